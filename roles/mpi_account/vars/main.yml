---
mpi_account_files: [authorized_keys, known_hosts, config]
