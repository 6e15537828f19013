---
argument_specs:
  main:
    short_description: Export the share to the members alone
    options:
      nfs_server_options:
        description: The export's options, as in exports(5). A fixed fsid is added.
