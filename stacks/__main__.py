from clusterproof.stacks.program import main

main()
