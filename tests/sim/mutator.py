"""Break each safety rule in turn, in this process only, and find the first seed or the scenario that catches it.

python -m tests.sim.mutator [WORDS…]
"""

import __future__

import argparse
import inspect
import io
import itertools
import sys
import textwrap
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import pytest

from tests.sim.ledger import Violation
from tests.sim.mutations import MUTATIONS
from tests.sim.seeds import LARGE_EVERY, draw, run_seed


@contextmanager
def mutated(mutation):
    function, source = mutation.function, inspect.getsource(mutation.function)
    assert mutation.old in source, f"{function.__qualname__} no longer says {mutation.old!r}"
    source = textwrap.dedent(source.replace(mutation.old, mutation.new))
    module = compile(source, "<mutated>", "exec", __future__.annotations.compiler_flag)
    original = function.__code__
    function.__code__ = next(each for each in module.co_consts if getattr(each, "co_name", "") == function.__name__)
    try:
        yield
    finally:
        function.__code__ = original


def catch(mutation, most_seeds):
    """What caught it, or None. That must pass without the mutation."""
    if mutation.scenario:
        arguments = [*_files_with(mutation.scenario), "-qx", "--tb=no", "-k", mutation.scenario]
        with redirect_stdout(io.StringIO()):
            assert pytest.main(arguments) == pytest.ExitCode.OK, f"{mutation.scenario} fails as it is"
            with mutated(mutation):
                has_failed = pytest.main(arguments) == pytest.ExitCode.TESTS_FAILED
        return f"scenario `{mutation.scenario}`" if has_failed else None
    with mutated(mutation):
        seed, failure = _first_failure(itertools.islice(_seeds_with(mutation.needs), most_seeds))
    if failure is None:
        return None
    run_seed(seed)
    return f"seed {seed}: " + (
        f"promise {failure.promise}" if isinstance(failure, Violation) else f"raises {failure!r}"
    )


def _files_with(scenario):
    paths = [path for name in ("sim", "protocol") for path in (Path(__file__).parents[1] / name).rglob("test_*.py")]
    return [str(path) for path in paths if scenario.split()[0] in path.read_text()]


def _first_failure(seeds):
    for seed in seeds:
        try:
            run_seed(seed)
        except Exception as failure:
            return seed, failure
    return None, None


def _seeds_with(needs):
    for seed in itertools.count(1):
        drawn = draw(seed)
        is_focused = len(drawn.activities) <= 2 and seed % LARGE_EVERY
        if is_focused and {*drawn.activities, *drawn.faults, *drawn.knobs}.issuperset(needs):
            yield seed


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim.mutator", description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*", help="only the rules that hold one of these")
    parser.add_argument("--seeds", type=int, default=300, help="how many to try for each rule")
    options = parser.parse_args()
    missed = 0
    print("| rule broken | caught by |\n| --- | --- |")
    for mutation in MUTATIONS:
        if not options.words or any(word in mutation.rule for word in options.words):
            caught = catch(mutation, options.seeds)
            missed += not caught
            print(f"| {mutation.rule} | {caught or 'NOTHING'} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
