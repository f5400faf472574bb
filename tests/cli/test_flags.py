from types import SimpleNamespace

import pytest
from pydantic import Field

from tropism.cli import flags
from tropism.cli.main import COMMANDS
from tropism.errors import UsageError
from tropism.learners.registry import find_learner
from tropism.runs.validation import validate
from tropism.settings import Settings


def parse(line, command="train"):
    parser = flags.Parser()
    COMMANDS[command].add_arguments(parser)
    return flags.parse(parser, line.split())


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        ("--hidden 32 16", "hidden", (32, 16)),
        ("--hidden 1e3 1e3", "hidden", (1000, 1000)),
        ("--image-size none", "image_size", None),
        ("--crop 1 2 3 4", "crop", (1, 2, 3, 4)),
        ("--num_envs 3", "num_envs", 3),
        ("--layer-norm True", "layer_norm", True),
        ("--hidden", "hidden", ()),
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
@pytest.mark.parametrize("order", ["ppo CartPole-v1 {}", "ppo {} CartPole-v1", "{} ppo CartPole-v1"])
def test_a_flag_gives_what_the_keyword_would(order, line, name, value):
    args = parse(order.format(line))
    assert (args.algo, args.env) == ("ppo", "CartPole-v1")
    assert getattr(validate("ppo", args.settings), name) == value


def test_settings_may_stand_anywhere_among_the_arguments():
    args = parse("--hidden 8 8 ppo --seed 3 --out here CartPole-v1 --display --lr=1")
    assert (args.algo, args.env, str(args.out), args.display) == ("ppo", "CartPole-v1", "here", True)
    assert args.settings == {"hidden": ("8", "8"), "seed": "3", "lr": "1"}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--layer-nrom ppo CartPole-v1 --seed 1", "no setting called 'layer_nrom'.*layer_norm"),
        ("ppo --learning-rate 1 CartPole-v1", "no setting called 'learning_rate'.*lr"),
        ("ppo CartPole-v1 --layer-norm maybe", "layer_norm cannot be 'maybe'"),
        ("ppo CartPole-v1 --hidden wide", "hidden cannot be 'wide'"),
    ],
)
def test_a_wrong_flag_is_refused_by_its_name(line, message):
    with pytest.raises(UsageError, match=message):
        validate("ppo", parse(line).settings)


class OwnSettings(Settings):
    double: bool = False
    atoms: int = 51
    widths: tuple[int, ...] = (4,)
    rates: list[float] = Field(default_factory=lambda: [0.5, 0.25])


@pytest.fixture
def own_learner(monkeypatch):
    own = SimpleNamespace(Settings=OwnSettings)
    monkeypatch.setattr(flags, "find_learner", lambda word: own if word == "mine:Own" else find_learner(word))


@pytest.mark.parametrize(
    ("line", "command"),
    [
        ("mine:Own --atoms 1e2 --widths 1e3 8 --rates 1e-3,2 --double envs:Maze-v0", "train"),
        ("--double mine:Own --widths 1e3 8 envs:Maze-v0 --atoms=1e2 --rates 1e-3 2", "train"),
        ("--atoms 1e2 --widths 1e3 8 --rates 1e-3 2 --double mine:Own envs:Maze-v0", "train"),
        ("--double envs:Maze-v0 --atoms 1e2 --widths 1e3 8 --rates 1e-3 2 --algos a.yaml mine:Own", "compare"),
    ],
)
def test_a_users_learner_gets_flags_from_plain_types(own_learner, line, command):
    args = parse(line, command)
    found = OwnSettings(**args.settings)
    assert args.env == "envs:Maze-v0"
    assert (found.double, found.atoms, found.widths, found.rates) == (True, 100, (1000, 8), [0.001, 2])


def test_a_users_learner_lists_its_settings(own_learner, capsys):
    with pytest.raises(SystemExit):
        parse("--out here mine:Own envs:Maze-v0 --help")
    assert "--rates 0.5,0.25" in capsys.readouterr().out
