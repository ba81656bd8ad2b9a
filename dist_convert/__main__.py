from dist_convert.cli.main import run

run()
