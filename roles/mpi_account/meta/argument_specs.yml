---
argument_specs:
  main:
    short_description: One MPI user with one uid, who logs in between members unattended and checks host keys
    options:
      mpi_account_authorized_keys:
        type: list
        elements: str
        description: Public keys, such as your own, that may also log in as the MPI user.
