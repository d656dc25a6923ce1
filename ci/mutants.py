"""Mutates the source of a correct kernel of every op, and counts the mutants that a default check catches.

Mutants that crash, or that a float64 comparison finds equivalent, are set aside. docs/benchmarks.md has the method.
Each mutant is kept in FOLDER/SEED/ once it is done, so the same command resumes a run, or reports it with new labels.

    python ci/mutants.py --count 320
"""

import argparse
import ast
import functools
import gc
import importlib
import itertools
import json
import multiprocessing
import resource
import secrets
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from mutation import report
from mutation.equivalence import Comparison
from mutation.mutations import Mutation, mutations, shuffled
from mutation.report import Record
from mutation.subjects import KERNEL, SUBJECTS, Subject

import kernvet.kernels.declared  # noqa: F401  (so that the fork server imports it once, and not each worker)
from kernvet.verify.engine.run import verify
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import DEFAULT_TIMEOUT, Settings, cores
from kernvet.verify.spec.discovery import Target

_MOST_BYTES = 8 * 2**30  # of each process: a mutant may ask for any amount
_numbers = itertools.count()


def checked(subject: Subject, mutation: Mutation, dtype: str | None = None) -> dict[str, str]:
    """Returns what a default check, stopped at its first failure, says of the mutant."""
    with tempfile.TemporaryDirectory() as folder:
        name = f"mutant_{next(_numbers)}"
        Path(folder, f"{name}.py").write_text(ast.unparse(subject.program(mutation, dtype)))
        sys.path.insert(0, folder)
        try:
            module = importlib.import_module(name)
            settings = Settings(device="cpu", exitfirst=True, compile_timeout=DEFAULT_TIMEOUT, failures_folder=folder)
            result = verify(Target(KERNEL, getattr(module, KERNEL), module), settings, Observer())
        finally:
            sys.path.remove(folder)
            sys.modules.pop(name, None)
    if result.interrupted:
        raise KeyboardInterrupt
    said = [{"symptom": x.symptom, "cause": x.cause, "case": str(x.case)} for x in result.faults]
    return {"verdict": result.verdict, **(said[0] if said else {})}


def score(op: str, quota: int, seed: int, folder: Path, audit: bool, dtype: str | None = None) -> list[Record]:
    """Tries the op's mutants in the seed's order, until `quota` of them run and are not equivalent."""
    file, subject, start = folder / f"{op}.jsonl", SUBJECTS[op], time.monotonic()
    records = [Record(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []
    done, every = {(x.place, x.before, x.after) for x in records}, mutations(subject.source)
    comparison = functools.cache(lambda: Comparison(op, seed))
    for mutation in shuffled(every, f"{seed}/{op}"):
        if sum(x.status == "differs" for x in records) >= quota:
            break
        place = f"kernels/{subject.module}.py:{mutation.line}:{mutation.column}"
        if (place, mutation.before, mutation.after) in done or not comparison().reaching(mutation):
            continue
        status, evidence = comparison().verdict(mutation)
        said = checked(subject, mutation, dtype) if status == "differs" or (audit and status == "equivalent") else {}
        line = subject.source.splitlines()[mutation.line - 1].strip()
        records.append(
            Record(op, mutation.kind, place, line, mutation.before, mutation.after, status, evidence, **said)
        )
        with file.open("a") as stream:
            print(json.dumps(vars(records[-1])), file=stream)
    print(f"{op}: {len(records)} of {len(every)} mutants tried, in {time.monotonic() - start:.0f} s", flush=True)
    return records


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=320, help="mutants to score, shared evenly among the ops")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="by default a fresh one")
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("--folder", type=Path, default=Path("build/mutants"))
    parser.add_argument("--audit", action="store_true", help="also check the equivalent mutants, which must pass")
    parser.add_argument("--dtype", help="check the mutants as kernels that take this dtype alone")
    parser.add_argument("ops", nargs="*", help="by default all")
    arguments = parser.parse_args()
    ops = arguments.ops or list(OPS)
    if missing := [op for op in ops if op not in SUBJECTS]:
        parser.error(f"ci/mutation/subjects.py has no kernel for {', '.join(missing)}, only for {', '.join(SUBJECTS)}")
    folder = arguments.folder / "-".join(filter(None, (str(arguments.seed), arguments.dtype)))
    folder.mkdir(parents=True, exist_ok=True)

    print(f"--seed {arguments.seed}", flush=True)
    torch.set_num_threads(1)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES if hard < 0 else min(hard, _MOST_BYTES), hard))
    gc.freeze()  # or each forked process would copy every page of torch's objects
    quota = -(-arguments.count // len(ops))
    job = functools.partial(
        score, quota=quota, seed=arguments.seed, folder=folder, audit=arguments.audit, dtype=arguments.dtype
    )
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("fork")) as pool:
        records = [record for of_op in pool.map(job, ops) for record in of_op]

    labels = report.read_labels()
    (folder / "listing.md").write_text(report.listing(records, labels))
    print(f"\n{report.summary(records, labels)}\nThe misses, causes and equivalents are in {folder / 'listing.md'}.")
    return 0 if report.meets_targets(report.counts(records, labels)) else 1


if __name__ == "__main__":
    sys.exit(main())
