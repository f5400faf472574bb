import argparse

import pytest

from tropism.cli import flags, train
from tropism.runs.validation import validate


def parse(line):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    train.add_arguments(parser)
    return flags.parse(parser, line.split())


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--hidden 32 16", "hidden", (32, 16)),
        ("--hidden 32,16", "hidden", (32, 16)),
        ("--hidden=[32,16]", "hidden", (32, 16)),
        ("--hidden (32, 16)", "hidden", (32, 16)),
        ("--hidden --seed 1", "hidden", ()),
        ("--hidden=", "hidden", ()),
        ("--hidden ()", "hidden", ()),
        ("--layer-norm", "layer_norm", True),
        ("--no-fused", "fused", False),
        ("--fused false", "fused", False),
        ("--stop-at -200", "stop_at", -200),
        ("--stop_at=-2e2", "stop_at", -200),
        ("--steps 1e6", "steps", 1_000_000),
        ("--steps 100_000", "steps", 100_000),
        ("--target-kl None", "target_kl", None),
        ("--curiosity none", "curiosity", None),
        ("--core None", "core", "none"),
        ("--init-from 123", "init_from", "123"),
        ("--seed 1 --seed 2", "seed", 2),
        ("--env-arg a=1 b=x=y --env-arg=c=false", "env_args", {"a": 1, "b": "x=y", "c": False}),
        (
            "--env-arg a=[1e-3,b] b=(1,2) c='7' d=None",
            "env_args",
            {"a": [0.001, "b"], "b": (1, 2), "c": "7", "d": None},
        ),
    ],
)
def test_a_flag_gives_what_the_keyword_would(line, name, value):
    assert getattr(validate("ppo", parse(f"ppo CartPole-v1 {line}").settings), name) == value


def test_settings_may_stand_anywhere_among_the_arguments():
    args = parse("--hidden 8 8 ppo --seed 3 --out here CartPole-v1 --display --lr=1")
    assert (args.algo, args.env, str(args.out), args.display) == ("ppo", "CartPole-v1", "here", True)
    assert args.settings == {"hidden": "8 8", "seed": "3", "lr": "1"}
