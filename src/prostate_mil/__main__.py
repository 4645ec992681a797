"""`python -m prostate_mil`."""

from prostate_mil.cli.app import app

if __name__ == "__main__":
    app(prog_name="prostate-mil")
