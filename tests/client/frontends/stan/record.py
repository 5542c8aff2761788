"""Writes recorded.json with CmdStan's compiler and libraries, and with g++.

    python -m tests.client.frontends.stan.record CMDSTAN_FOLDER [NAME ...]

All programs go into one executable, record.cpp, which takes minutes where CmdStan's own makefile would take
half an hour. Intel's TBB must be on the compiler's paths.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from tests.client.frontends.stan import cases


def build(cmdstan, names, folder):
    models = []
    for name in names:
        subprocess.run([cmdstan / "bin/stanc", cases.path_of(name), f"--o={folder / name}.hpp"], check=True)
        # Without Stan's virtual base class, only the methods that are called are compiled.
        code = re.sub(
            r"(public |: )model_base_crtp(<\w+>)?",
            r"\1stan::model::prob_grad",
            (folder / f"{name}.hpp").read_text(),
        )
        models.append(code.replace("const final", "const").partition("using stan_model")[0])
    (folder / "models.hpp").write_text(
        "".join(models) + "#define FOR_EACH_MODEL(F) " + " ".join(f"F({x})" for x in names)
    )
    math = cmdstan / "stan/lib/stan_math"
    patterns = (
        "lib/eigen_*",
        "lib/boost_*",
        "lib/sundials_*/include",
        "lib/sundials_*/src/sundials",
        "../rapidjson_*",
    )
    includes = [folder, cmdstan / "stan/src", math, *(x for pattern in patterns for x in math.glob(pattern))]
    flags = ["-std=c++17", "-w", "-D_REENTRANT", "-DTBB_INTERFACE_NEW", *(f"-I{x}" for x in includes)]
    libraries = [*sorted(math.glob("lib/sundials_*/lib/*.a")), "-ltbb", "-pthread"]
    subprocess.run(
        ["g++", *flags, cases.FOLDER / "record.cpp", *libraries, "-o", folder / "recorder"], check=True
    )
    return folder / "recorder"


def rounded(x, digits=12):
    return [float(f"{each:.{digits}g}") for each in np.ravel(x)]


def record(recorder, name):
    def run(numbers):
        draws = cases.DRAWS if "random_" in cases.path_of(name).read_text() else 1
        command, text = [recorder, cases.DATA, name, str(draws)], " ".join(map(str, numbers))
        return subprocess.run(
            command, input=text, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines()

    points = cases.points_for(dim := int(run([])[0]))
    lines = [line.split() for line in run(points.ravel().tolist())[1:]]
    densities = [
        rounded([row[0], cases.projected(row[1:]), np.linalg.norm(row[1:])]) if np.isfinite(row[0]) else None
        for row in (np.array(line, float) for line in lines[: len(points)])
    ]
    draws, elements = np.array(lines[len(points) + 1 :], float), defaultdict(dict)
    for number, column in enumerate(lines[len(points)]):
        variable, *index = column.split(".")
        elements[variable.replace(":", ".")][tuple(map(int, index))] = number
    values, random = {}, {}
    for variable, columns in elements.items():
        own = draws[:, [columns[index] for index in sorted(columns)]]
        if variable.startswith("random_"):
            own = cases.statistics(own)
            cuts = np.reshape(rounded(np.quantile(own, cases.LEVELS, 0) + 1e-4, 7), (len(cases.LEVELS), -1))
            random[variable] = {"cuts": rounded(cuts), "shares": rounded((own[:, None] <= cuts).mean(0))}
        else:
            (values[variable],) = rounded(cases.projected(own[0]))
    return {"dim": dim, "densities": densities, "values": values, "random": random}


if __name__ == "__main__":
    names, records = sys.argv[2:] or cases.PROGRAMS, cases.recorded() if sys.argv[2:] else {}
    with tempfile.TemporaryDirectory() as folder:
        recorder = build(Path(sys.argv[1]), names, Path(folder))
        for name in names:
            try:
                records[name] = record(recorder, name)
            except subprocess.CalledProcessError:
                print(f"Stan could not run {name}", file=sys.stderr)
    lines = (f"{json.dumps(name)}: {json.dumps(records[name])}" for name in sorted(records))
    cases.RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
