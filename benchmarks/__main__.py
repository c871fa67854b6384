"""The command behind `make bench`."""

import compileall
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import chart, results
from benchmarks.harness import ROOT, Bench
from benchmarks.suites import SUITES


@click.command(epilog=f"Suites: {', '.join(SUITES)}.", context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(SUITES), metavar="[SUITE]...")
@click.option("--rows", type=click.IntRange(1000), default=2_000_000, help="Rows of the main table.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Rounds to take the median of.")
@click.option("--seconds", type=click.IntRange(1), default=2, help="Length of one round of HTTP load.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=ROOT / "build/bench")
def main(suites: tuple[str, ...], rows: int, repeats: int, seconds: int, out: Path) -> None:
    """Run the suites, or all of them. Each replaces its own earlier results in --out.

    A missed target is a result. A wrong answer, from kvexport or from a peer, ends the run.
    """
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for package in ("exporter", "backends", "server", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip would have, even where Python may not write bytecode.
    for name in suites or SUITES:
        click.secho(f"\n{name}", bold=True)
        started, found = time.monotonic(), []
        # Not in /tmp, which may be memory, where fsync is free.
        with TemporaryDirectory(prefix="scratch-", dir=out) as scratch:
            bench = Bench(rows, repeats, seconds, Path(scratch))
            for result in import_module(f"benchmarks.suites.{name}").run(bench):
                click.echo(f"  {result}")
                found.append(result)
        results.save(out, name, f"--rows {rows} --repeats {repeats} --seconds {seconds}", found)
        click.echo(f"  ({time.monotonic() - started:.0f} s)")

    everything = [result for run in results.load(out).values() for result in run.results]
    chart.draw(everything, out / "chart.svg")
    verdicts = [result.verdict for result in everything]
    click.echo(f"\n{out / 'results.md'}: {verdicts.count('met')} targets met, {verdicts.count('MISSED')} missed.")


if __name__ == "__main__":
    main()
