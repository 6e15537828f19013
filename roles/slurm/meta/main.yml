---
dependencies:
  - {role: mpi, tags: always}
