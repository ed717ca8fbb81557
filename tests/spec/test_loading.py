import json
import sys

import pytest

from auditor import AuditError
from auditor.spec.cases import expand
from auditor.spec.loading import load

SWEPT = """
@mechanism(
    claim=lambda epsilon: [PureDP(epsilon), KLPrivacy(epsilon / 2)],
    data=lambda n=3: Records(Real(0, 1), n),
    sweep={"epsilon": [1, 2], "bound": [5, 6]},
)
def swept(data, epsilon=1.0, bound=1): ...
"""


def named(name):
    return f"@mechanism(claim=PureDP(1), data=Queries(1))\ndef {name}(data): ...\n"


def test_a_sweep_gives_one_case_for_each_combination_and_claim(write):
    cases = expand(load(str(write(SWEPT))), {})
    assert [(c.setting.params["bound"], c.claim.epsilon) for c in cases] == [
        (bound, claimed)
        for epsilon in (1, 2)
        for bound in (5, 6)
        for claimed in (epsilon, epsilon / 2)
    ]


def test_a_set_parameter_replaces_its_sweep_and_reaches_the_domain(write):
    cases = expand(load(str(write(SWEPT + named("other")))), {"epsilon": 4, "n": 7})
    assert [case.claim.epsilon for case in cases] == [4, 2, 4, 2, 1]
    assert cases[0].setting.domain.n == 7
    assert cases[0].setting.keywords == {"epsilon": 4, "bound": 5}


def test_a_folder_gives_its_mechanisms_and_runs_no_other_file(write, tmp_path):
    write(named("first"), "a.py")
    write(named("second"), "inner/b.py")
    write("raise SystemExit", ".hidden/c.py")
    (tmp_path / "setup.py").write_text("raise SystemExit")
    assert [found.name for found in load(str(tmp_path))] == ["first", "second"]


def test_an_imported_mechanism_counts_only_if_it_is_named_or_alone(write):
    imported = "from auditor.models.laplace import private_mean\n"
    path = write(imported + named("own"))
    assert [found.name for found in load(str(path))] == ["own"]
    assert [found.name for found in load(f"{path}::private_mean")] == ["private_mean"]
    assert [found.name for found in load(str(write(imported)))] == ["private_mean"]


def test_one_function_can_make_two_claims_under_two_names(write):
    source = "def f(data): ...\n" + "".join(
        f"{name} = mechanism(claim=PureDP({k}), data=Queries(1))(f)\n"
        for k, name in enumerate("ab")
    )
    assert [(m.name, m.claim.epsilon) for m in load(str(write(source)))] == [("a", 0), ("b", 1)]


def test_a_file_saved_on_windows_under_a_librarys_name_loads(write):
    path = write(named("m"), "my folder/numpy.py")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert [found.name for found in load(str(path.parent))] == ["m"]


def survivors(target):
    """The names of the cases that can be audited, and the error of each mechanism that cannot."""
    failures = []
    cases = expand(load(str(target), failures.append), {}, failures.append)
    return [case.setting.mechanism.name for case in cases], {f.name: f.message for f in failures}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        ("claim=PureDP(1), data=Records(Real(1, 0), n=-3)", "reversed bounds"),
        ("claim=PureDP(1), data=Records(Real(0, 1), n=10**9)", "limit"),
        ("claim=PureDP(-1), data=Queries(1)", "epsilon is -1"),
        ("claim=PureDP(1), data=Queries(1), loss=3", "loss must be"),
        ("clam=PureDP(1), data=Queries(1)", "clam"),
        ("claim=PureDP(1), data=lambda n=-3: Records(Real(0, 1), n)", "-3"),
        ("claim=PureDP(1), data=Records(Real(0, 1), 3), dataset=Table('no.csv')", "no.csv"),
        ("data=Queries(1)", "makes no claim"),
    ],
)
def test_a_bad_mechanism_leaves_the_others(write, stated, message):
    path = write(f"{named('first')}@mechanism({stated})\ndef bad(data): ...\n{named('last')}")
    names, errors = survivors(path)
    assert (names, list(errors)) == (["first", "last"], ["bad"])
    assert "mechanism.py:5: " in errors["bad"]
    assert message in errors["bad"]
    assert survivors(f"{path}::last") == (["last"], {})
    assert survivors(f"{path}::bad") == ([], errors)
    with pytest.raises(AuditError, match=message):
        expand(load(str(path)), {})


def test_a_bad_value_leaves_the_rest_of_its_sweep(write):
    names, errors = survivors(write(SWEPT.replace("[1, 2]", "[-1, 2]")))
    assert names == ["swept"] * 4
    assert "epsilon is -1" in errors["swept"]


def test_what_needs_a_bad_definition_gets_its_error_and_never_an_earlier_value(write):
    source = """
        domain = Queries(1)
        @mechanism(claim=PureDP(1), data=domain)
        def good(data): ...
        domain = Records(Real(1, 0), n=3)
        @mechanism(claim=PureDP(1), data=domain)
        def at_once(data): ...
        @mechanism(claim=PureDP(1), data=lambda: domain)
        def later(data): ...
        twice = compose(at_once, at_once)
    """
    names, errors = survivors(write(source))
    assert (names, set(errors)) == (["good"], {"at_once", "later", "twice"})
    assert all("mechanism.py:6: " in text and "reversed" in text for text in errors.values())


@pytest.mark.parametrize("source", ["scales = {}; scales['a'] = PureDP(-1)", "1 / 0", "def f(:"])
def test_a_file_that_may_be_half_set_up_is_not_audited_but_its_neighbours_are(write, source):
    path = write(named("doubtful") + source, "a.py")
    write(named("good"), "b.py")
    names, errors = survivors(path.parent)
    assert (names, list(errors)) == (["good"], [str(path)])
    assert "a.py:5: " in errors[str(path)]


def test_a_package_loads_as_python_would_but_for_its_bad_mechanisms(write, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(named("good") + named("bad").replace("(1)", "(-1)"), "partly_bad/a.py")
    write("1 / 0", "partly_bad/b.py")
    text = '"Doc."\nfrom __future__ import annotations\nfrom . import a\n"Not doc."\nx: Unknown = 1'
    (tmp_path / "partly_bad/c.py").write_text(text)
    names, errors = survivors("partly_bad")
    assert (names, set(errors)) == (["good"], {"bad", "partly_bad.b"})
    assert sys.modules["partly_bad"].c.__doc__ == "Doc."


def test_every_command_goes_on_past_a_bad_mechanism(dpaudit, write, tmp_path):
    coin = """
@mechanism(claim=PureDP(1.1), data=Records(Integer(0, 1), n=1))
def good(data):
    return data[0] ^ numpyro.sample("flip", dist.Bernoulli(0.25))
"""
    write(coin.replace("good", "bad") + coin)
    assert dpaudit("check", "mechanism.py", "--json", "r.json").returncode == 0
    write(coin.replace("good(data", "bad(data, k=1").replace("n=1", "n=-3") + coin)
    assert dpaudit("check", "mechanism.py::good").returncode == 0
    for *arguments, shown in (
        ("list", "mechanism.py", "mechanism.py::good"),
        ("compare", "mechanism.py", "--only", "pure_dp", "--set", "k=2", "1.098"),
        ("replay", "r.json", "NOT REFUTED  good"),
        ("check", "mechanism.py", "--baseline", "r.json", "--json", "new.json", "VERIFIED  good"),
    ):
        done = dpaudit(*arguments)
        assert (done.returncode, done.stdout.count(shown)) == (2, 1), done
        assert done.stderr.count("error: mechanism.py:3: ") == 1
    (error,) = json.loads((tmp_path / "new.json").read_text())["errors"]
    assert error["mechanism"] == "bad"
