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
