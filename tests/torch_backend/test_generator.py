"""The generator, on small allowlists and the installed torch's schemas."""

import ast
import importlib
import json
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def generator(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("generate_torch_ops")


@pytest.fixture
def generate(generator, tmp_path):
    """Gives the text of each file that these names generate."""

    def run(*names, options=()):
        allowlist = tmp_path / "torch_ops.yaml"
        allowlist.write_text("".join(f"- {name}\n" for name in names))
        generator.main([str(tmp_path / "out"), "--allowlist", str(allowlist), *options])
        return {path.name: path.read_text() for path in (tmp_path / "out").iterdir()}

    return run


def schemas(files):
    rows = files["aten_table.inc"].splitlines()[1:]
    return [json.JSONDecoder().raw_decode(row[1:])[0].removesuffix(" -> ()") for row in rows]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        pytest.param(["abs"], ["abs(Tensor(a) input, Tensor(a!) out)"], id="self-is-input"),
        pytest.param(
            ["_softmax"],
            ["internal_softmax(Tensor(a) input, int dim, bool half_to_float, Tensor(a!) out)"],
            id="internal",
        ),
        pytest.param(
            ["gather"],
            [
                "gather(Tensor input, int dim, Tensor index, bool sparse_grad=False, "
                "Tensor(a!) out)",
                "gather(Tensor input, Tensor index, int dim, bool sparse_grad=False, "
                "Tensor(a!) out)",
            ],
            id="tensors-first-and-no-dimname",
        ),
        pytest.param(
            ["rand"],
            ["rand(int[] size, Tensor(a!) out)"],
            id="hidden-generator-and-equal-signatures",
        ),
        pytest.param(
            ["cummax"],
            ["cummax(Tensor input, int dim, Tensor(a!) values, Tensor(b!) indices)"],
            id="two-outputs",
        ),
        pytest.param(
            ["pow"],
            [
                "pow(Scalar input, Tensor(a) exponent, Tensor(a!) out)",
                "pow(Tensor(a) input, Scalar exponent, Tensor(a!) out)",
                "pow(Tensor(a) input, Tensor(a) exponent, Tensor(a!) out)",
            ],
            id="a-scalar-for-a-tensor-keeps-its-place",
        ),
        pytest.param(
            ["fill_"],
            [
                "fill(Tensor(a!) input, Scalar value)",
                "fill(Tensor(a!) input, Tensor value)",
                "fill(Tensor(a) input, Scalar value, Tensor(a!) out)",
                "fill(Tensor(a) input, Tensor value, Tensor(a!) out)",
            ],
            id="in-place",
        ),
        pytest.param(
            ["index"], ["index(Tensor input, Tensor?[] indices, Tensor(a!) out)"], id="list-of-none"
        ),
    ],
)
def test_signatures(generate, names, expected):
    assert sorted(schemas(generate(*names))) == sorted(expected)


def test_a_scalar_for_a_tensor_moves_with_the_tensors(generate):
    moved = "scatter(Tensor(a) input, Tensor index, Scalar value, int dim, Tensor(a!) out)"
    assert moved in schemas(generate("scatter"))


def test_plain_out_wins_among_equal_signatures(generate):
    # `bernoulli_(self, p)` takes two tensors too.
    table = generate("bernoulli_", "bernoulli")["aten_table.inc"]
    assert '(Tensor(a) input, Tensor(a!) out) -> ()", "aten::bernoulli", "out"' in table
    assert "(Tensor(a!) input, Tensor p)" not in table


def test_metadata(generate):
    def param(name, kind, index):
        flags = {"is_tensor": kind == "Tensor", "is_out": name == "out"}
        return {"name": name, "type": kind, **flags, "schema_index": index}

    entries = json.loads(generate("multinomial", "clamp")["torch_ops_metadata.json"])["ops"]
    assert [[p["type"] for p in e["params"]] for e in entries[:2]] == [
        ["Tensor", "Scalar?", "Scalar?", "Tensor"],
        ["Tensor", "Tensor?", "Tensor?", "Tensor"],
    ]
    assert [p["is_tensor"] for p in entries[1]["params"]] == [True, False, False, True]
    assert entries[2] == {
        "name": "multinomial",
        "aten_name": "multinomial",
        "overload_name": "multinomial",
        "params": [
            param("input", "Tensor", 0),
            param("num_samples", "SymInt", 1),
            param("replacement", "bool", 2),
            param("out", "Tensor", 4),
        ],
    }


@pytest.mark.parametrize(
    ("name", "namespace", "struct"),
    [
        ("abs", "infini::ops", "Abs"),
        ("special_erf", "infini::ops::special", "Erf"),
        ("fft_fft", "infini::ops::fft", "Fft"),
        ("internal_linalg_det", "infini::ops::internal::linalg", "Det"),
        ("upsample_nearest2d", "infini::ops", "UpsampleNearest2d"),
    ],
)
def test_cpp_names(generator, name, namespace, struct):
    assert generator.cpp_name(name) == (namespace, struct)


def test_only_underscored_names_are_internal(generator):
    for name in generator.read_allowlist(ROOT / "scripts/torch_ops.yaml", ()):
        namespace, _ = generator.cpp_name(generator.operator_name(name))
        assert ("internal" in namespace) == name.startswith("_"), name


def test_a_native_class_is_not_declared_again(generate):
    files = generate("abs", "softmax")
    assert "struct Abs " in files["aten.h"]
    assert "struct Softmax " not in files["aten.h"]
    assert any(schema.startswith("softmax(") for schema in schemas(files))


def test_stubs_are_python_with_every_short_form(generate):
    tree = ast.parse(generate("random_", "elu")["_aten.pyi"])
    functions = [f for f in tree.body if isinstance(f, ast.FunctionDef)]
    assert [len(f.args.args) for f in functions if f.name == "elu"] == [5, 4, 3, 2]


def test_a_missing_name_is_reported_and_still_declared(generate, capsys):
    files = generate("abs", "not_in_torch")
    assert "not_in_torch" in capsys.readouterr().out
    assert "missing=not_in_torch\n" in files["torch_backend.txt"]
    assert "struct NotInTorch " in files["aten.h"]


def test_without_torch_the_same_classes_are_declared(generate):
    def structs(files):
        return [line for line in files["aten.h"].splitlines() if "struct" in line]

    files = generate("abs", "sub_", options=["--without-torch"])
    assert "version=" not in files["torch_backend.txt"]
    assert structs(files) == structs(generate("abs", "sub_"))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["abs", "add"], r"torch_ops.yaml:2: `add` has a hand-written implementation"),
        (["abs", "abs"], r"torch_ops.yaml:2: `abs` is listed twice"),
        (["abs: 1"], r"torch_ops.yaml:1: expected `- name`"),
    ],
)
def test_a_bad_allowlist_is_an_error(generate, names, message):
    with pytest.raises(SystemExit, match=message):
        generate(*names)
