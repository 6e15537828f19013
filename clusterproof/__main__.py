from clusterproof.cli.app import main

main()
