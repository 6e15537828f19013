---
mpi_account_authorized_keys: []
