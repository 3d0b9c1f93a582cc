from unstall.cli import main

main()
