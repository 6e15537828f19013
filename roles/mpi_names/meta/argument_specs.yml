---
argument_specs:
  main:
    short_description: Make every member's names resolve to its MPI address, and none to loopback
    options: {}
