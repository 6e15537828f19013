---
nfs_server_options: rw,sync,root_squash,no_subtree_check
