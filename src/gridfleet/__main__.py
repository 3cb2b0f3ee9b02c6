from gridfleet.cli.main import main

main(prog_name="gridfleet")
