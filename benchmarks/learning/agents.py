"""Games of several agents, with no settings but `steps`, each judged by its own measure.

python -m benchmarks.learning.agents kuhn leduc --seeds 0 1 2
python -m benchmarks.learning.agents speed    # needs stable-baselines3 and supersuit
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import cache, partial
from statistics import fmean

import numpy as np
import pyspiel
from open_spiel.python import policy as tabular
from open_spiel.python.algorithms import exploitability

import tropism as tp

CONTINUOUS = {"continuous_actions": True}


def exploitability_of(name: str, run: tp.Run) -> dict[str, float]:
    game = pyspiel.load_game(name)

    def probabilities(state):
        seat, mask = state.current_player(), np.array(state.legal_actions_mask())
        obs = np.append(state.information_state_tensor(), np.eye(game.num_players())[seat])
        found = run.policies[f"player_{seat}"].distribution(obs, mask=mask)
        return {action: found[action] for action in state.legal_actions()}

    return {
        "exploitability": exploitability.exploitability(game, tabular.tabular_policy_from_callable(game, probabilities))
    }


def against_minimax(run: tp.Run) -> dict[str, float]:
    """Every line of play is tried, and not only minimax's: it counts those that the policy loses."""

    def board(state, seat):
        planes = np.reshape(state.observation_tensor(0), (3, 3, 3))[[2, 1] if seat == 0 else [1, 2]]
        mask = np.array(state.legal_actions_mask(), np.int8)
        return {"observation": planes.transpose(1, 2, 0).astype(np.int8), "action_mask": mask}

    def state_of(history):
        state = pyspiel.load_game("tic_tac_toe").new_initial_state()
        for action in history:
            state.apply_action(action)
        return state

    @cache
    def value(first, second):
        state = state_of([a for pair in zip(first, (*second, None)) for a in pair if a is not None])
        if state.is_terminal():
            return state.returns()[0]
        return (min if state.current_player() else max)(value_of(state.child(a)) for a in state.legal_actions())

    def value_of(state):
        history = state.history()
        return state.returns()[0] if state.is_terminal() else value(*(tuple(sorted(history[k::2])) for k in (0, 1)))

    def lost(state, seat, is_perfect):
        if state.is_terminal():
            return int(state.returns()[seat] < 0)
        if state.current_player() == seat:
            return lost(state.child(int(run.policy.act(board(state, seat))[0])), seat, is_perfect)
        replies = [state.child(action) for action in state.legal_actions()]
        return sum(
            lost(each, seat, is_perfect) for each in replies if not is_perfect or value_of(each) == value_of(state)
        )

    return {
        name: sum(lost(state_of([]), seat, is_perfect) for seat in (0, 1))
        for name, is_perfect in (("lines lost to minimax", True), ("lines lost to anyone", False))
    }


def against_mcts(run: tp.Run, games: int = 200) -> dict[str, float]:
    """PettingZoo's policy plays on OpenSpiel's board, against OpenSpiel's search with one random rollout a leaf."""
    game, results = pyspiel.load_game("connect_four"), []
    for number in range(games):
        bot = pyspiel.MCTSBot(game, pyspiel.RandomRolloutEvaluator(1, number), 2.0, 100, 1000, True, number, False)
        state, seat = game.new_initial_state(), number % 2
        while not state.is_terminal():
            planes = np.reshape(state.observation_tensor(0), (3, 6, 7))[[seat, 1 - seat], ::-1]
            obs = {"observation": planes.transpose(1, 2, 0), "action_mask": np.array(state.legal_actions_mask())}
            state.apply_action(int(run.policy.act(obs)[0]) if state.current_player() == seat else bot.step(state))
        results.append(state.returns()[seat])
    against_random = tp.evaluate(run.policy, "classic/connect_four-v3", 1000, seed=1, opponents="random")
    return {"wins over random": against_random.wins / 1000, "wins over MCTS": fmean(each > 0 for each in results)}


def of_spread(run: tp.Run) -> dict[str, float]:
    return {"return": tp.evaluate(run.policy, "mpe/simple_spread-v4", 500, seed=1, env_args=CONTINUOUS).mean_return}


def with_and_without_speech(run: tp.Run) -> dict[str, float]:
    play = partial(tp.evaluate, run.policies, "mpe/simple_speaker_listener-v4", 300, seed=1)
    return {"return": play().mean_return, "silenced": play(opponents={"speaker_0": lambda: 0}).mean_return}


GAMES: dict[str, tuple[str, dict, int, Callable[[tp.Run], dict[str, float]]]] = {
    "tic-tac-toe": ("classic/tictactoe-v3", {}, 300_000, against_minimax),
    "connect-four": ("classic/connect_four-v3", {}, 9_000_000, against_mcts),
    "kuhn": ("open_spiel/kuhn_poker", {}, 600_000, partial(exploitability_of, "kuhn_poker")),
    "leduc": ("open_spiel/leduc_poker", {}, 10_000_000, partial(exploitability_of, "leduc_poker")),
    "spread": ("mpe/simple_spread-v4", CONTINUOUS, 1_500_000, of_spread),
    "speaker-listener": ("mpe/simple_speaker_listener-v4", {}, 100_000, with_and_without_speech),
}


def learn(name: str, seed: int, steps: int | None = None) -> None:
    env, env_args, usual_steps, judge = GAMES[name]
    began = time.process_time()
    run = tp.train("ppo", env, env_args=env_args, steps=steps or usual_steps, seed=seed, threads=1, backend="sync")
    row = {"game": name, "seed": seed, "steps": run.steps, "CPU seconds": round(time.process_time() - began)}
    print(json.dumps(row | judge(run)), flush=True)


def speed(steps: int = 12_288, rounds: int = 3) -> None:
    """Steps of simple_spread for each CPU second, in turns. Stable-Baselines3 does the work that Tropism chose to."""
    import supersuit
    import torch
    from mpe2 import simple_spread_v4
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    options = {"env_args": CONTINUOUS, "steps": 2_000_000, "threads": 1, "backend": "sync", "eval_every": 0}
    run, env = tp.Run("ppo", "mpe/simple_spread-v4", **options), simple_spread_v4.parallel_env(**CONTINUOUS)
    ours = run.settings
    rows = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env(**CONTINUOUS))
    same_work = {"n_steps": ours.rollout_steps, "batch_size": ours.minibatch_size, "n_epochs": ours.epochs}
    same_work["policy_kwargs"] = {"net_arch": list(ours.hidden), "activation_fn": torch.nn.ReLU}
    peers = {
        name: PPO("MlpPolicy", supersuit.concat_vec_envs_v1(rows, worlds, base_class="stable_baselines3"), **settings)
        for name, worlds, settings in (("SB3, same work", ours.num_envs, same_work), ("SB3, its defaults", 2, {}))
    }

    def alone() -> None:
        for episode in range(steps // 25):
            env.reset(seed=episode)
            while env.agents:
                env.step(dict.fromkeys(env.agents, np.full(5, 0.5, np.float32)))

    def train() -> None:
        for _ in range(steps // (ours.num_envs * ours.rollout_steps)):
            next(run)

    work = {"the game alone": alone, "Tropism": train} | {
        name: partial(x.learn, 3 * steps) for name, x in peers.items()
    }
    next(run)
    for _ in range(rounds):
        rates = {}
        for name, call in work.items():
            began = time.process_time()
            call()
            rates[name] = round(steps / (time.process_time() - began))
        print(json.dumps(rates), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("games", nargs="+", choices=[*GAMES, "speed"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int)
    args = parser.parse_args()
    for name in args.games:
        if name == "speed":
            speed()
            continue
        for seed in args.seeds:
            learn(name, seed, args.steps)


if __name__ == "__main__":
    main()
