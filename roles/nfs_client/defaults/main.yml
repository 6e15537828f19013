---
nfs_client_options: vers=4,hard,lookupcache=positive
nfs_client_remount: false
