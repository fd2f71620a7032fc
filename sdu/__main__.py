from sdu.cli import main

main()
