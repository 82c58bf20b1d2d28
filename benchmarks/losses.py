"""Trains whole models of `race.py` for 50 steps, compiled and in eager, and compares the losses.

python benchmarks/losses.py MODEL ... [--peer fuser-graphs] [--tiny]
"""

import argparse

import torch
from programs import PROGRAMS
from race import PEERS, compiler_of

STEPS, LEARNING_RATE = 50, 2e-5


def losses(name, peer, is_tiny):
    """Both peers start from the same weights, and see the same batch in every step."""
    program, parameters = PROGRAMS[name], []

    def compiler(model):
        parameters.extend(model.parameters())
        return compiler_of(peer)(model)

    torch.manual_seed(0)
    case = program.build(compiler, *(program.tiny if is_tiny else program.full))
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE)
    for _ in range(STEPS):
        yield case.step()[0].item()
        optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", choices=PROGRAMS, metavar="MODEL")
    parser.add_argument("--peer", default="fuser", choices=PEERS)
    parser.add_argument("--tiny", action="store_true", help="sizes that need no GPU")
    args = parser.parse_args()
    for name in args.models:
        ours, eager = (list(losses(name, peer, args.tiny)) for peer in (args.peer, "eager"))
        gap = max(abs(a - b) for a, b in zip(ours, eager))
        print(
            f"{name}: {ours[0]:.4f} -> {ours[-1]:.4f}, eager {eager[0]:.4f} -> {eager[-1]:.4f};"
            f" the largest difference is {gap:.4f}"
        )


if __name__ == "__main__":
    main()
