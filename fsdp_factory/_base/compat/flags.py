"""The one private name of argparse."""

import argparse


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions
