---
# By this comment, teardown knows the account as one that it may remove.
mpi_account_comment: MPI user made by clusterproof
mpi_account_files: [authorized_keys, known_hosts, config]
