"""Print a JSON schema of the config file, for editors."""

import argparse
import json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def run(flags: argparse.Namespace) -> None:
    from fsdp_factory.config.schema import file_schema

    print(json.dumps(file_schema(), indent=2))
