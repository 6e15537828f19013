---
argument_specs:
  main:
    short_description: Mount the share, now and at boot
    options:
      nfs_client_options:
        description: >-
          The mount's options, as in nfs(5). With lookupcache=positive, a file made on one host shows on the others
          at once.
      nfs_client_remount:
        type: bool
        description: Export and mount afresh even if nothing seems to have changed. A share in use stops the run.
