"""The command behind `make bench`."""

import compileall
import sys
import time
import traceback
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import chart, release, results
from benchmarks.harness import BACKENDS, ROOT, Bench
from benchmarks.results import Run, Table
from benchmarks.suites import SUITES


@click.command(epilog=f"Suites: {', '.join(SUITES)}.", context_settings={"show_default": True})
@click.argument("suites", nargs=-1, type=click.Choice(SUITES), metavar="[SUITE]...")
@click.option("--rows", type=click.IntRange(1000), default=2_000_000, help="Rows of the main table; the others follow.")
@click.option("--repeats", type=click.IntRange(1), default=3, help="Rounds to take the median of.")
@click.option("--seconds", type=click.IntRange(1), default=2, help="Length of one round of HTTP load, at most.")
@click.option("--store", "stores", multiple=True, type=click.Choice(list(BACKENDS)), help="Compare only on these.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), default=ROOT / "build/bench")
def main(suites: tuple[str, ...], rows: int, repeats: int, seconds: int, stores: tuple[str, ...], out: Path) -> None:
    """Run the suites, or all of them. Each replaces its own earlier results in --out.

    A missed target is a result. A wrong answer, from kvexport or from a peer, fails its suite. The others still run,
    and the exit status is 1.
    """
    out = out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    for folder in ("exporter", "backends", "server", "benchmarks"):
        compileall.compile_dir(ROOT / folder, quiet=1)  # As pip would have, even where Python may not write bytecode.
    release.unpacked()
    backends = {backend: BACKENDS[backend] for backend in stores or BACKENDS}
    # Not in /tmp, which may be memory, where fsync is free.
    with TemporaryDirectory(prefix="scratch-", dir=out) as scratch, ExitStack() as stack:
        bench = Bench(rows, repeats, seconds, Path(scratch), stack, backends)
        failed = [name for name in suites or SUITES if not _run(name, bench, out)]

    judged = [result for run in results.load(out).values() for result in run.results if result.target]
    missed = [result for result in judged if result.verdict == "MISSED"]
    click.secho(f"\n{len(judged) - len(missed)} targets met, {len(missed)} missed. See {out}.", bold=True)
    for result in missed:
        click.echo(f"  {result}")
    if failed:
        sys.exit(f"These suites failed: {', '.join(failed)}.")


def _run(name: str, bench: Bench, out: Path) -> bool:
    click.secho(f"\n{name}", bold=True)
    started = time.monotonic()
    run = Run(f"--rows {bench.rows} --repeats {bench.repeats} --seconds {bench.seconds}", results.machine())
    try:
        for found in import_module(f"benchmarks.suites.{name}").run(bench):
            if isinstance(found, Table):
                click.echo(f"\n{found}\n")
                run.tables.append(found)
            else:
                click.echo(f"  {found}")
                run.results.append(found)
        run.finished = True
    except Exception:
        traceback.print_exc()
    finally:
        results.save(out, name, run)
    chart.draw([result for run in results.load(out).values() for result in run.results], out / "chart.svg")
    click.echo(f"  ({time.monotonic() - started:.0f} s)")
    return run.finished


if __name__ == "__main__":
    main()
