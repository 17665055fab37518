"""Copies in every format, as the format's own loader reads them."""

import json
import math
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import numpy_helper
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from certmark.local_files import model_files
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.files import NamedFile
from support import hub_folders
from support.devices import on_each_device
from support.fingerprinting import Project, key_by_definition
from support.model_files import Files, codes, mlp
from support.onnx_text import save_onnx

WIDTHS = (40, 50, 4)
MATRICES = ("0.weight", "2.weight")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    return Files(folder)


def state(dtype=torch.float32):
    return mlp(*WIDTHS).to(dtype).state_dict()


def refused(code, work, *arguments, **fields):
    with pytest.raises(InputError) as caught:
        work(*arguments, **fields)
    assert caught.value.code == code, str(caught.value)
    return str(caught.value)


@torch.no_grad()
def assert_marked(project, result, before, after, names=MATRICES):
    """w = w₀ + ρ·a·k up to the type's rounding, and the score is that of the stored values."""
    assert {n: (t.dtype, t.shape) for n, t in after.items()} == {
        n: (t.dtype, t.shape) for n, t in before.items()
    }
    product = squares = 0
    for name, old in before.items():
        wanted = old
        if name in names:
            k = key_by_definition(project.secret(result), name, old.shape)
            size = old.double().square().mean(1, keepdim=True).sqrt()
            wanted = (old + result.strength * size * k).to(old.dtype)
            product += float((after[name] * k).sum())
            squares += float(after[name].double().square().sum())
        torch.testing.assert_close(
            after[name], wanted, **{} if name in names else {"atol": 0, "rtol": 0}
        )
    assert result.score == pytest.approx(product / math.sqrt(squares), rel=1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_safetensors_keep_their_header_and_types(project, files, dtype):
    file = files.new("model.safetensors")
    save_file(state(dtype), file.path, {"format": "pt", "author": "someone"})
    result, [copy] = project.use(file).mark(strength=0.3)
    assert_marked(project, result, state(dtype), load_file(copy.path))
    header = 8 + int.from_bytes(file.path.read_bytes()[:8], "little")
    assert (copy.name, copy.path.read_bytes()[:header]) == (
        file.name,
        file.path.read_bytes()[:header],
    )


@pytest.mark.parametrize("old", [False, True])
def test_a_checkpoint_keeps_all_else_that_it_holds(project, files, old):
    weights = state()
    weights["2.weight"] = weights["2.weight"].T.contiguous().T
    file = files.checkpoint({"epoch": 7, "model": weights, "best": np.float64(0.5)}, old=old)
    result, [copy] = project.use(file).mark(strength=0.3)
    content = torch.load(copy.path, weights_only=False)
    assert_marked(project, result, weights, content["model"])
    assert (content["epoch"], content["best"]) == (7, 0.5)
    assert copy.path.stat().st_size == file.path.stat().st_size
    assert old or zipfile.ZipFile(copy.path).testzip() is None


@pytest.mark.parametrize("architecture", [None, "none"])
def test_a_pt2_stays_one(project, files, architecture):
    project.use(files.pt2(mlp(*WIDTHS), (40,)), architecture=architecture)
    result, [copy] = project.mark(strength=0.3)
    with copy.open() as stream:
        assert_marked(project, result, state(), torch.export.load(stream).state_dict)


def test_the_old_weights_beside_new_ones_do_not_go_out_unmarked(project, files):
    pair = [files.safetensors(state()), files.pt2(mlp(*WIDTHS, seed=5), (40,))]
    result, (weights, program) = project.use(pair, architecture=None).mark(strength=0.3)
    assert_marked(project, result, state(), load_file(weights.path))
    with program.open() as stream:
        assert_marked(project, result, state(), torch.export.load(stream).state_dict)


def onnx_files(folder, weights, *, external=False, raw=True):
    text = """<ir_version: 8, opset_import: ["": 17]> net (float[N, 40] x) => (float[N, 4] y) {
        h = Gemm <transB = 1> (x, w0, b0)  r = Relu(h)  y = Gemm <transB = 1> (r, w2, b2) }"""
    model = onnx.parser.parse_model(text)
    for name, each in weights.items():
        values = each.numpy().tobytes() if raw else each.flatten().tolist()
        model.graph.initializer.append(
            onnx.helper.make_tensor(name, 1, each.shape, values, raw=raw)
        )
    places = {"save_as_external_data": external, "location": "w.bin", "size_threshold": 500}
    onnx.save(model, folder / "model.onnx", **places)
    return [NamedFile(path.name, path) for path in sorted(folder.iterdir())]


def onnx_state():
    return {f"{name[2]}{name[0]}": each for name, each in state().items()}


@pytest.mark.parametrize("form", [{}, {"raw": False}, {"external": True}], ids=str)
def test_onnx_stays_onnx_and_what_its_graph_never_reads_is_not_marked(project, files, form):
    weights = onnx_state() | {"decoy": torch.randn(30, 30)}
    project.use(onnx_files(files.folder(), weights, **form), architecture=None)
    result, copies = project.mark(strength=0.3)
    folder = files.folder()
    for file in copies:
        (folder / file.name).write_bytes(file.path.read_bytes())
    stored = onnx.load(folder / "model.onnx").graph.initializer
    after = {each.name: torch.tensor(numpy_helper.to_array(each)) for each in stored}
    assert_marked(project, result, weights, after, ("w0", "w2"))
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert session.run(None, {"x": np.ones((1, 40), np.float32)})[0].shape == (1, 4)


def sharded(files, weights, save=None):
    places = {name: f"model-{name[0]}.{'bin' if save else 'safetensors'}" for name in weights}
    found = [files.raw(b"{}", "config.json")]
    found.append(files.raw(json.dumps({"weight_map": places}).encode(), "model.index.json"))
    for shard in sorted(set(places.values())):
        found.append(file := files.new(shard))
        (save or save_file)({n: t for n, t in weights.items() if places[n] == shard}, file.path)
    return found


@pytest.mark.parametrize("save", [None, torch.save])
def test_shards_are_marked_as_one_model(project, files, save):
    given = sharded(files, state(), save)
    result, copies = project.use(given, architecture=None).mark(strength=0.3)
    assert ([f.name for f in copies], copies[:2]) == ([f.name for f in given], given[:2])
    load = torch.load if save else load_file
    assert_marked(project, result, state(), load(copies[2].path) | load(copies[3].path))
    assert project.certify(copies).radius == pytest.approx(result.radius)


def test_shards_must_be_those_of_their_index(project, files):
    given = sharded(files, state())
    assert "model-2" in refused("missing_file", project.use, given[:3])
    refused("too_many_files", project.use, [given[0], *given[2:]])
    refused("unknown_format", project.use, [*given, files.raw(b"\x89HDF", "tf_model.h5")])
    save_file(state(), given[3].path)
    assert "0.weight" in refused("missing_file", project.use, given)
    given[3].path.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert "Git LFS" in refused("unknown_format", project.use, given)


@pytest.mark.parametrize("save", ["safetensors", "checkpoint"])
def test_a_tied_matrix_counts_once_and_a_mask_is_left_alone(project, files, save):
    weights = state() | {"mask": torch.ones(20, 20).tril().log()}
    weights["head"] = weights["0.weight"]
    result, [copy] = project.use(getattr(files, save)(weights)).mark(strength=0.3)
    after = (load_file if save == "safetensors" else torch.load)(copy.path)
    assert torch.equal(after.pop("head"), after["0.weight"])
    del weights["head"]
    assert_marked(project, result, weights, after)
    found = project.certify(copy)
    assert (found.marked_share, found.added_weights) == (2200 / (2254 + 400), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_weights_that_look_like_a_mask_or_a_table_are_counted(project, files, dtype):
    coarse = {"first": (torch.arange(4000).view(100, 40) % 2).to(dtype)}
    project.use(files.safetensors(state() | coarse))
    assert "first" in refused("quantised_original", project.mark)
    _, copy = project.mark(strength=0.3, parameters=["*"])
    assert project.certify(copy).marked_share == 2200 / (2254 + 4000)

    _, [plain] = project.use(files.safetensors(state())).mark(strength=0.3)
    assert project.certify(files.safetensors(load_file(plain.path) | coarse)).added_weights == 4000


def test_other_weights_in_the_file_are_pointed_out(project, files):
    file = files.checkpoint({"model": state(), "ema": mlp(*WIDTHS, seed=1).state_dict()})
    refused("several_candidates", project.use(file).mark)
    result, [copy] = project.use(file, checkpoint_key="ema").mark(strength=0.3)
    assert "unmarked_weights" in codes(result.warnings)
    found = project.certify(copy, {"checkpoint_key": "ema"})
    assert (found.is_issued_copy, found.marked_share) == (True, 2200 / (2 * 2254))
    other = {"checkpoint_key": "model"}
    refused("several_candidates", project.certify, copy, other, fingerprint=result.fingerprint)


def test_weights_are_pointed_out_wherever_a_checkpoint_keeps_them(project, files):
    average = list(mlp(*WIDTHS, seed=1).state_dict().values())
    for extra in ({"shadow": average}, [{"param_groups": [], "ema": tuple(average)}]):
        project.use(files.checkpoint({"model": state(), "more": extra}))
        assert "more." in project.mark(strength=0.3)[0].warnings[0].message


@pytest.mark.parametrize(
    "views",
    [
        lambda flat: (flat[:2400].view(40, 60), flat[1:2401].view(40, 60)),
        lambda flat: (flat[:2400].view(40, 60), flat[:2400].view(40, 60).t()),
        lambda flat: (flat[:2400].view(40, 60), flat[2400:].unfold(0, 60, 50)),
    ],
)
def test_no_radius_counts_a_stored_number_twice(project, files, views):
    def marked(a, b):
        return project.use(files.checkpoint({"a": a, "b": b})).mark(strength=0.3)

    flat = torch.randn(4800, generator=torch.manual_seed(0))
    _, [copy] = marked(*flat.view(2, 40, 60))
    assert project.certify(copy).dimension == len(flat)

    result, [copy] = marked(*views(flat))

    assert "weights_overlap" in codes(result.warnings)
    refused("uncounted_weights", project.certify, copy)
    apart = {name: each.contiguous().clone() for name, each in torch.load(copy.path).items()}
    assert project.certify(files.checkpoint(apart)).dimension == result.dimension


def test_a_negated_view_has_no_numbers_of_its_own(project, files):
    weights = dict(zip("ab", torch.randn(2, 40, 60, generator=torch.manual_seed(0)), strict=True))
    result, [copy] = project.use(files.safetensors(weights)).mark(strength=0.3)
    a = load_file(copy.path)["a"]

    altered = files.checkpoint({"a": a, "b": a._neg_view()})

    refused("uncounted_weights", project.certify, altered, fingerprint=result.fingerprint)


def test_tensors_count_even_in_an_object_that_is_not_read(project, files):
    _, [copy] = project.use(files.checkpoint({"model": state()})).mark(strength=0.3)
    marked = torch.load(copy.path)

    found = project.certify(files.checkpoint(marked | {"args": Namespace(original=state())}))

    assert found.added_weights == sum(each.numel() for each in state().values())
    flat = torch.randn(1000)
    beside = {"step": flat[0], "args": Namespace(original=flat.view(50, 20))}
    assert project.certify(files.checkpoint(marked | beside)).added_weights == 1001
    twice = files.checkpoint(marked | {Path("model"): 0})
    refused("several_candidates", project.certify, twice)


def test_a_part_that_was_left_unmarked_is_pointed_out_after_a_merge(project, files):
    parts = {"a": {"0.weight": state()["0.weight"]}, "b": {"2.weight": state()["2.weight"]}}
    _, [copy] = project.use(files.checkpoint(parts), checkpoint_key="a").mark(strength=0.3)
    marked, other = torch.load(copy.path).values()

    alone, merged = (project.certify(files.checkpoint(each)) for each in (marked, marked | other))

    assert "unmarked_weights" in codes(merged.warnings) - codes(alone.warnings)


def test_two_towers_in_one_dictionary_are_both_marked(project, files):
    towers = {
        f"{side}.layers.{n}": t
        for at, side in enumerate(("query", "passage"))
        for n, t in mlp(*WIDTHS, seed=at).state_dict().items()
    }
    assert project.use(files.safetensors(towers)).mark(strength=0.3)[0].dimension == 2 * 2200


def test_small_tables_and_masks_of_any_kind_do_not_stop_a_copy(project, files):
    mask = torch.tensor([[0, -1, -math.inf], [0, -3e38, -1]])
    weights = state() | {"table": torch.arange(24, dtype=torch.uint8).view(8, 3), "mask": mask}
    result, [copy] = project.use(files.safetensors(weights)).mark(strength=0.3)
    assert_marked(project, result, weights, load_file(copy.path))


def test_a_suspect_cannot_hide_behind_other_tensors(project, files):
    made, [copy] = project.use(files.safetensors(state())).mark(strength=0.4)
    weights, innocent = load_file(copy.path), mlp(*WIDTHS, seed=1).state_dict()
    odd = {
        "%x": torch.ones(2, 2),
        "z": torch.ones(2, dtype=torch.complex64),
        "deep": torch.ones([1] * 9),
    }
    for suspect in (
        files.safetensors(weights | odd),
        files.checkpoint(weights | odd),
        files.checkpoint({"discriminator": innocent, "generator": weights}),
        files.checkpoint({"model": innocent, "kept": list(weights.values())}),
        files.checkpoint({name: (-each)._neg_view() for name, each in weights.items()}),
    ):
        scores = project.trace(suspect).matches[0].scores
        assert scores.get("aligned_values", scores["values"]) == pytest.approx(made.score)


def test_a_copy_is_found_beside_weights_that_are_closer_to_the_original(project, files):
    made, [copy] = project.use(files.safetensors(state())).mark(strength=0.8)
    found = project.trace(files.checkpoint({"reference": state(), "tuned": load_file(copy.path)}))
    assert (found.decision, codes(found.warnings)) == ("detected", {"other_weights"})
    assert found.matches[0].scores["aligned_values"] > made.score / 2


# Each is a float32 of under 1e-3, or two of them, with which some format begins or ends.
MARKS = [b"PK\x03\x04", b"PK\x01\x02PK\x05\x06", b"\x08\x07\x12\x00", b"\x80\x02\x00\x00"]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("external", [False, True])
def test_weights_that_spell_another_format_do_not_stop_a_trace(project, files, mark, external):
    def saved(weights):
        if external:
            return onnx_files(files.folder(), weights, external=True)
        return files.safetensors(weights)

    _, [copy] = project.use(files.safetensors(onnx_state())).mark(strength=0.5)
    weights, spelt = load_file(copy.path), torch.frombuffer(bytearray(mark), dtype=torch.float32)
    weights["w0"][0, : len(spelt)] = spelt
    assert project.trace(saved({"w0": weights["w0"]} | weights)).decision == "detected"


def test_an_original_with_two_equal_files_can_be_traced(project, files):
    folder, weights = (
        files.folder(),
        {"w": torch.randn(40, 40), "a": torch.zeros(300), "b": torch.zeros(300)},
    )
    model = onnx.load(onnx_files(files.folder(), weights)[0].path)
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    _, copy = project.use([NamedFile(path.name, path) for path in folder.iterdir()]).mark(
        strength=0.5
    )
    assert project.trace(copy).decision == "detected"


def test_a_tied_tensor_counts_under_any_of_its_names_and_must_be_marked_under_all(project, files):
    made, [copy] = project.use(files.safetensors(state() | {"z": state()["0.weight"]})).mark(
        strength=0.3
    )
    weights = load_file(copy.path)
    resaved = files.safetensors(
        {name: each for name, each in weights.items() if name != "0.weight"}
    )
    found = project.certify(resaved)
    assert (found.score, found.marked_share) == (pytest.approx(made.score), 2200 / 2254)
    assert project.trace(resaved).matches[0].scores["values"] == pytest.approx(made.score)

    restored = files.safetensors(weights | {"z": state()["0.weight"]})
    assert project.certify(restored).score is None
    assert project.certify(restored, fingerprint=made.fingerprint).added_weights == 2000
    moved = files.safetensors(load_file(resaved.path) | {"other": state()["0.weight"]})
    assert project.certify(moved).added_weights == 2000
    halved = files.safetensors(
        {name: each.half() for name, each in load_file(resaved.path).items()}
    )
    refused("issued_copy", project.use(halved).mark, strength=0.3)


def test_a_matrix_of_two_integers_keeps_its_zero_point(project, files):
    _, [copy] = project.use(files.safetensors(state())).mark(strength=0.5)
    coarse = {name: (128 + load_file(copy.path)[name].sign()).byte() for name in MATRICES}
    coarse |= {f"{name}_zero_point": torch.tensor(128).byte() for name in MATRICES}
    signs = project.trace(copy).matches[0].scores["signs"]
    assert project.trace(files.safetensors(coarse)).matches[0].scores["values"] == pytest.approx(
        signs
    )


def test_a_tensor_that_is_alike_only_in_its_corner_cancels_nothing(project, files):
    made, [copy] = project.use(files.safetensors({"w": torch.randn(200, 200)})).mark(strength=0.3)
    decoy = -(true := load_file(copy.path)["w"])
    decoy[:64, :64] *= -1
    [match] = project.trace(files.safetensors({"a": decoy, "m": true, "z": decoy})).matches
    assert match.scores["aligned_values"] == pytest.approx(made.score)


def test_an_original_is_known_by_its_weights_whatever_else_its_folder_holds(project, files):
    weights, config = files.safetensors(state()), files.raw(b"{}", "config.json")
    _, leak = project.use([weights, config]).mark(strength=0.4)
    project.use([weights, config, files.raw(b"Hello", "README.md")]).mark(strength=0.4)
    for original in (project.sources["original"][0], weights):
        found = project.use(original, "original").trace(leak)
        assert [match.decision for match in found.matches] == ["detected", "not_detected"]
    backup = NamedFile("model.bak", weights.path)
    refused("too_many_files", project.use, [weights, config, backup])


def test_weights_in_a_branch_or_a_stale_pt2_count_as_added(project, files):
    _, [copy] = project.use(files.safetensors(onnx_state())).mark(strength=0.3)
    [file], [inner] = (onnx_files(files.folder(), w) for w in (load_file(copy.path), onnx_state()))
    model, branch = onnx.load(file.path), onnx.load(inner.path).graph
    model.graph.node.append(onnx.helper.make_node("If", ["c"], ["z"], then_branch=branch))
    onnx.save(model, file.path)
    assert project.certify(file).added_weights == 2254

    _, [copy] = project.use(files.safetensors(state())).mark(strength=0.3)
    assert project.certify([files.pt2(mlp(*WIDTHS), (40,)), copy]).added_weights == 2200


def test_a_small_model_is_told_what_would_work(project, files):
    advice = refused("too_small", project.use(files.safetensors(state())).mark)
    strength = float(advice.split("`strength` of ")[1].split()[0])
    assert project.mark(strength=strength)[0].radius > 0
    tiny = files.safetensors(mlp(4, 4, 4).state_dict())
    assert "triggers" in refused("too_small", project.use(tiny).mark)


@pytest.mark.parametrize(
    ("name", "change", "code"),
    [
        ("0.weight", lambda w: w.index_fill(0, torch.tensor(3), math.nan), "non_finite_weights"),
        ("0.weight", lambda w: w.index_fill(0, torch.tensor(3), math.inf), "non_finite_weights"),
        ("0.weight", lambda w: (w / w.abs().max() * 65000).half(), "non_finite_weights"),
        ("0.bias", lambda w: w * math.nan, "non_finite_weights"),
        ("0.weight", lambda w: (w * 500).to(torch.int8), "quantised_original"),
        ("0.weight", lambda w: w.to(torch.float8_e4m3fn), "quantised_original"),
    ],
)
def test_weights_that_cannot_be_marked_are_named(project, files, name, change, code):
    project.use(files.safetensors(state() | {name: change(state()[name])}))
    assert name in refused(code, project.mark, strength=0.3)


def test_an_issued_copy_is_no_original_even_in_another_format(project, files):
    result, [copy] = project.use(files.safetensors(state())).mark(strength=0.4)
    halved = files.checkpoint({name: each.half() for name, each in load_file(copy.path).items()})
    renamed = files.safetensors({f"model.{n}": t for n, t in load_file(copy.path).items()})
    for file in (copy, halved, renamed):
        assert result.fingerprint in refused("issued_copy", project.use(file).mark, strength=0.4)
    assert project.use(files.checkpoint(state())).mark(strength=0.4)[0].radius


def test_only_an_owner_gets_a_score_for_anything_but_an_issued_copy(project, files):
    made, [copy] = project.use(files.safetensors(state())).mark(strength=0.3)
    altered = load_file(copy.path)
    altered["2.weight"][0, 0] += 1e-3
    altered, resaved = files.safetensors(altered), files.checkpoint(load_file(copy.path))
    asked = {"fingerprint": made.fingerprint, "require": {"radius": 0}}
    found = project.certify(altered, **asked)
    assert (found.verdict, found.is_issued_copy) == ("pass", False)

    project.fingerprints.may_score = False
    assert project.certify(resaved, **asked).radius == pytest.approx(made.radius)
    found = project.certify(altered, **asked)
    assert (found.verdict, found.score, found.sums) == ("fail", None, None)


def test_a_requirement_is_met_only_by_a_larger_radius(project, files):
    made, copy = project.use(files.safetensors(state())).mark(strength=0.3)
    weights = torch.cat([load_file(copy[0].path)[name].flatten() for name in MATRICES]).double()
    found = project.certify(copy, norm="inf")
    assert found.relative_radius == pytest.approx(found.radius / weights.square().mean().sqrt())
    for field in ("radius", "relative_radius"):
        proved = getattr(project.certify(copy), field)
        verdicts = [project.certify(copy, require={field: proved * s}).verdict for s in (0.999, 1)]
        assert verdicts == ["pass", "fail"]
    assert project.certify(copy, significance=1e-9).radius < made.radius


def test_marked_tensors_that_the_graph_no_longer_reads_prove_nothing(project, files):
    made, [copy] = project.use(files.safetensors(onnx_state())).mark(strength=0.3)
    [file] = onnx_files(files.folder(), load_file(copy.path) | {"other": torch.randn(50, 40)})
    model = onnx.load(file.path)
    model.graph.node[0].input[1] = "other"
    onnx.save(model, file.path, format="protobuf")
    assert "w0" in refused("idle_weights", project.certify, file, {"architecture": None})
    assert "w0" in refused("idle_weights", project.certify, file)
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, file.path, format="protobuf")
    found = project.certify(file, fingerprint=made.fingerprint)
    assert (found.added_weights, codes(found.warnings)) == (2000, {"added_weights", "graph_unread"})


class Table(nn.Module):
    """Only the first `used` of its rows reach the output."""

    def __init__(self, used, held="once"):
        super().__init__()
        self.used, self.head = used, nn.Parameter(torch.ones(2))
        rows = torch.randn(1000, 64)
        self.rows = nn.Buffer(rows) if held == "as a buffer" else nn.Parameter(rows)
        self.again = self.rows if held == "under two names" else None

    def forward(self, x):
        return (x @ self.rows[: self.used].T).tanh().mean(1, keepdim=True) * self.head


AS_GRAPH = {"architecture": None}


@pytest.mark.parametrize("held", ["once", "under two names", "as a buffer"])
def test_a_mark_must_outlast_the_zeroing_of_rows_that_nothing_reads(project, files, held):
    """The score is about the strength times the root of the count, which is 2.4 for one row."""
    read_as = {} if held == "as a buffer" else AS_GRAPH
    _, copy = project.use(files.pt2(Table(1, held), (64,)), **read_as).mark(strength=0.3)

    assert "63,936 marked numbers" in refused("idle_weights", project.certify, copy, AS_GRAPH)
    assert "63,936 marked numbers" in refused("idle_weights", project.certify, copy)
    renamed = [NamedFile("model.pt", copy[0].path)]
    refused("idle_weights", project.certify, renamed, {"input_shape": (7,)})


def test_the_shape_of_bare_tensors_cannot_put_spare_rows_to_use(project, tmp_path):
    body = (
        "n = Shape<start=1>(x) first = Constant<value = int64[1] {0}>() "
        "used = Slice(rows, first, n, first) y = MatMul(x, used)"
    )
    rows = np.random.default_rng(0).normal(size=(1000, 64))
    file = NamedFile("m.onnx", save_onnx(tmp_path / "m.onnx", body, "L", 64, rows=rows))
    _, copy = project.use(file).mark(strength=0.3)

    refused("idle_weights", project.certify, copy, AS_GRAPH | {"input_shape": (1,)})
    assert "graph_unread" in codes(project.certify(copy, {"input_shape": (1000,)}).warnings)


def test_an_equal_tensor_that_is_read_in_a_marked_ones_place_is_traced(project, tmp_path):
    body = "a = Constant<value = int64[1] {0}>() b = Constant<value = int64[1] {2}>() "
    body += "used = Slice(rows, a, b, a) y = MatMul(x, used)"
    rows = np.random.default_rng(0).normal(size=(6400, 10))
    file = NamedFile("m.onnx", save_onnx(tmp_path / "m.onnx", body, 2, rows=rows))
    _, [copy] = project.use(file).mark(strength=0.3)
    model = onnx.load(copy.path, format="protobuf")
    model.graph.initializer.append(model.graph.initializer[0])
    model.graph.initializer[1].name = model.graph.node[2].input[0] = "again"
    onnx.save(model, tmp_path / "twice.onnx")

    twice = NamedFile("twice.onnx", tmp_path / "twice.onnx")
    assert "64,000 marked numbers" in refused("idle_weights", project.certify, twice)


def test_a_name_that_was_tied_to_a_marked_tensor_does_not_stand_for_it(project, tmp_path):
    rng = np.random.default_rng(0)
    w = rng.normal(size=(784, 10))
    path = save_onnx(tmp_path / "m.onnx", "y = MatMul(x, w)", 784, w=w, w2=w)
    made, [copy] = project.use(NamedFile("m.onnx", path)).mark(strength=0.3)
    model = onnx.load(copy.path, format="protobuf")
    [again] = [each for each in model.graph.initializer if each.name == "w2"]
    again.CopyFrom(numpy_helper.from_array(rng.normal(size=w.shape).astype("f"), "w2"))
    model.graph.node[0].input[1] = "w2"
    onnx.save(model, tmp_path / "other.onnx")

    other, asked = NamedFile("other.onnx", tmp_path / "other.onnx"), made.fingerprint
    assert "7,840 marked" in refused("idle_weights", project.certify, other, fingerprint=asked)


def test_numbers_that_an_attribute_lists_count_as_added(project, tmp_path):
    rng = np.random.default_rng(0)
    path = save_onnx(tmp_path / "m.onnx", "y = MatMul(x, w)", 784, w=rng.normal(size=(784, 10)))
    made, [copy] = project.use(NamedFile("m.onnx", path)).mark(strength=0.3)
    model = onnx.load(copy.path, format="protobuf")
    listed = {"coefficients": rng.normal(size=784).tolist(), "domain": "ai.onnx.ml"}
    model.graph.node.append(onnx.helper.make_node("LinearRegressor", ["x"], ["other"], **listed))
    onnx.save(model, tmp_path / "more.onnx")

    more = NamedFile("more.onnx", tmp_path / "more.onnx")
    assert project.certify(more, fingerprint=made.fingerprint).added_weights == 784


class Projected(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.head = torch.randn(200, 100), nn.Linear(100, 50)

    def forward(self, x):
        return self.head((x @ self.frozen).relu())


@pytest.mark.parametrize(("read_as", "marked"), [(AS_GRAPH, 5000), ({}, 25_000)])
def test_a_layer_in_a_plain_attribute_is_marked_or_warned_of(project, files, read_as, marked):
    made, copy = project.use(files.pt2(Projected(), (200,)), **read_as).mark(strength=0.3)

    found = project.certify(copy, read_as)

    assert found.dimension == marked
    assert codes(found.warnings) == ({"mostly_unmarked"} if read_as else set())
    assert codes(found.warnings) <= codes(made.warnings)


@pytest.mark.parametrize("held", ["flat", "as a repeating view", "in an operator's list"])
def test_a_layer_that_takes_no_mark_is_warned_of(project, files, tmp_path, held):
    head, layer = torch.randn(50, 100), torch.randn(20_000)
    if held == "in an operator's list":
        model = onnx.load(save_onnx(tmp_path / "m.onnx", "y = MatMul(x, w)", 50, w=head.numpy()))
        listed = {"coefficients": layer.tolist(), "domain": "ai.onnx.ml"}
        model.graph.node.append(onnx.helper.make_node("LinearRegressor", ["y"], ["z"], **listed))
        onnx.save(model, tmp_path / "m.onnx")
        original = NamedFile("m.onnx", tmp_path / "m.onnx")
    else:
        layer = layer if held == "flat" else layer[:10_000].expand(2, -1)
        original = files.checkpoint({"layer": layer, "head": head})
    made, copy = project.use(original).mark(strength=0.3)

    [warning] = (w for w in project.certify(copy).warnings if w.code == "mostly_unmarked")

    assert "5,000 weights, beside 20,000 numbers" in warning.message
    assert warning in made.warnings


def test_idle_zeros_do_not_hide_how_few_weights_are_marked(project, files):
    class Padded(Projected):
        def forward(self, x):
            return (x @ self.frozen).relu() @ self.rows[:50].T

    network = Padded()
    network.head, network.rows = None, nn.Parameter(torch.randn(550, 100))
    network.rows.data[50:] = 0
    _, copy = project.use(files.pt2(network, (200,)), **AS_GRAPH).mark(strength=0.3)

    said = {each.code: each.message for each in project.certify(copy, AS_GRAPH).warnings}

    assert "50,000 marked numbers have no path" in said["idle_weights"]
    assert "5,000 weights, beside 20,000 numbers" in said["mostly_unmarked"]


def test_a_small_unused_tensor_in_a_mark_does_no_harm(project, files):
    network = Table(1000)
    network.spare = nn.Parameter(torch.randn(10, 64))
    made, copy = project.use(files.pt2(network, (64,))).mark(strength=0.3)

    found = project.certify(copy)

    assert (found.radius, found.warnings) == (pytest.approx(made.radius), ())


def test_what_a_pruning_mask_shuts_out_is_idle_though_onnx_holds_it_as_a_weight(project, tmp_path):
    mask, body = np.zeros((100, 64)), "pruned = Mul(w, mask) y = MatMul(x, pruned)"
    mask[:, 0][:50] = 1
    path = save_onnx(tmp_path / "m.onnx", body, 100, 64, w=torch.randn(100, 64), mask=mask)
    _, copy = project.use(NamedFile(path.name, path), **AS_GRAPH).mark(strength=0.3)

    assert "6,350 marked numbers" in refused("idle_weights", project.certify, copy, AS_GRAPH)


@pytest.mark.parametrize("how", ["where", "masked_fill", "BatchNorm"])
def test_so_is_what_a_fixed_choice_or_a_zero_scale_shuts_out(project, files, how):
    class Pruned(nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.norm = nn.Parameter(torch.randn(200, 32)), nn.BatchNorm1d(200)
            self.kept = nn.Buffer(torch.arange(200)[:, None] == 0)
            if how == "BatchNorm":
                self.norm.weight.data[1:] = 0

        def forward(self, x):
            w = self.w.masked_fill(~self.kept, 0) if how == "masked_fill" else self.w
            w = torch.where(self.kept, w, 0) if how == "where" else w
            return self.norm(x @ w.T).relu()

    made, copy = project.use(files.pt2(Pruned(), (32,)), **AS_GRAPH).mark(strength=0.3)

    assert "old_weights" not in codes(made.warnings)
    assert "6,368 marked numbers" in refused("idle_weights", project.certify, copy, AS_GRAPH)


@pytest.mark.parametrize("used", [200, 1000])
def test_a_radius_that_idle_rows_swell_is_warned_of_and_cannot_pass(project, files, used):
    made, copy = project.use(files.pt2(Table(used), (64,)), **AS_GRAPH).mark(strength=0.3)
    most = {"require": {"radius": 0.8 * made.radius}}

    warnings = codes(project.certify(copy, AS_GRAPH).warnings)

    if used == 1000:
        assert (warnings, project.certify(copy, AS_GRAPH, **most).verdict) == (set(), "pass")
    else:
        assert warnings == {"idle_weights"}
        refused("idle_weights", project.certify, copy, AS_GRAPH, **most)


@pytest.mark.parametrize(("strength", "found"), [(0.03, {"idle_weights"}), (0.5, set())])
def test_a_text_models_mark_that_rests_on_its_tables_is_warned_of(
    project, tmp_path, strength, found
):
    hub_folders.text_folder(tmp_path / "bert", vocab_size=20000)
    _, copy = project.use(model_files(tmp_path / "bert"), **AS_GRAPH).mark(strength=strength)

    assert codes(project.certify(copy, AS_GRAPH).warnings) == found


def quantised_forms(files, weights):
    from onnxruntime.quantization import quantize_dynamic

    [plain] = onnx_files(files.folder(), weights)
    quantize_dynamic(plain.path, (file := files.new("int8.onnx")).path)
    yield "aligned_values", file
    scales = {name: weights[name].abs().amax(1) / 127 for name in ("w0", "w2")}
    yield (
        "values",
        files.checkpoint(
            {
                n: torch.quantize_per_channel(weights[n], s, torch.zeros(len(s)), 0, torch.qint8)
                for n, s in scales.items()
            }
        ),
    )
    tensors = {f"{name}_scale": scale[:, None] for name, scale in scales.items()}
    for dtype in (torch.int8, torch.float8_e4m3fn):
        codes = {name: (weights[name] / s[:, None]).round().to(dtype) for name, s in scales.items()}
        yield "values", files.safetensors(tensors | codes)


@pytest.mark.filterwarnings("ignore")
def test_quantised_suspects_are_read_as_their_real_values(project, files):
    uneven = onnx_state()
    uneven["w0"] = uneven["w0"] * torch.linspace(0.1, 3, 50)[:, None]
    made, [copy] = project.use(files.safetensors(uneven)).mark(strength=0.4)
    for view, suspect in quantised_forms(files, load_file(copy.path)):
        [match] = project.trace(suspect).matches
        assert match.scores[view] == pytest.approx(made.score, rel=0.01), suspect.name


def test_a_trace_names_those_whose_copies_went_into_the_suspect_and_no_others(project, files):
    project.use(original := files.safetensors(mlp(100, 100, 10).state_dict()))
    copies = [load_file(project.mark(strength=0.3)[1][0].path) for _ in range(6)]
    mean = {name: (copies[1][name] + copies[4][name]) / 2 for name in copies[0]}

    found = project.trace(files.safetensors(mean))

    named = {match.recipient for match in found.matches[:2] if match.decision == "detected"}
    assert (named, len(found.matches)) == ({"number 2", "number 5"}, 6)
    assert {each["recipient"] for each in project.statement.predicate["named"]} == named
    assert project.trace(original).decision == "not_detected"
    stranger = project.trace(files.safetensors({"w": torch.randn(7, 9)}))
    assert (stranger.decision, codes(stranger.warnings)) == ("not_detected", {"nothing_compared"})
    refused("no_fingerprints", project.use(files.safetensors(mean), "original").trace, original)


@pytest.fixture
def taught(project, files, tmp_path):
    """A network, and inputs with the labels that it gives them, so that it starts at 100%."""
    module = mlp(30, 200, 5, activation=nn.Tanh).requires_grad_(False)
    module[0].weight.mul_(5).sub_(module[0].weight.mean(1, keepdim=True))
    x = torch.rand(3000, 30)
    top = module(x).topk(2)
    clear = top.values[:, 0] - top.values[:, 1] > 0.05
    x, y = x[clear], top.indices[clear, 0]
    for field, rows in (
        ("dataset", slice(400, None)),
        ("test_dataset", slice(400)),
        ("probes", slice(400)),
    ):
        np.savez(path := tmp_path / f"{field}.npz", x=x[rows], y=y[rows])
        project.add_dataset(field, path)
    project.use(files.safetensors(module.state_dict()), architecture="mlp", activation="tanh")

    def accuracy(file):
        module.load_state_dict(load_file(file.path))
        return float((module(x[:400]).argmax(1) == y[:400]).double().mean())

    return accuracy


def test_repair_wins_accuracy_back_and_keeps_the_keys_share(project, taught):
    asked = {"strength": 0.5, "test_dataset": "t"}
    plain, [unrepaired] = project.mark(**asked)
    project.fingerprints.serial -= 1
    repaired, [copy] = project.mark(**asked, dataset="d")

    assert (plain.accuracy_before, plain.accuracy_after) == (1, taught(unrepaired))
    assert (
        repaired.accuracy_after == repaired.agreement == taught(copy) > plain.accuracy_after + 0.05
    )
    assert "accuracy_fell" in codes(plain.warnings)
    keys = {
        n: key_by_definition(project.secret(plain), n, load_file(copy.path)[n].shape)
        for n in MATRICES
    }
    before, after = (
        sum((load_file(f.path)[n] * k).sum() for n, k in keys.items()) for f in (unrepaired, copy)
    )
    assert float(after) == pytest.approx(float(before), rel=1e-5)


def test_auto_takes_more_strength_the_more_accuracy_it_may_spend(project, taught):
    found = [project.mark(test_dataset="t", max_accuracy_loss=loss) for loss in (0.15, 0.3)]
    assert [
        taught(copy) >= least for (_, [copy]), least in zip(found, (0.85, 0.7), strict=True)
    ] == [True] * 2
    assert found[0][0].strength < found[1][0].strength


def test_repair_keeps_the_triggers(project, taught, tmp_path):
    """They lie far from the data, and the key has moved half of them."""
    x = np.random.default_rng(0).integers(2, size=(16, 30)).astype(np.float32)
    module = mlp(30, 200, 5, activation=nn.Tanh)
    module.load_state_dict(load_file(project.sources["model"][0][0].path))
    np.savez(tmp_path / "triggers.npz", x=x, y=module(torch.tensor(x)).argmax(1))
    project.add_dataset("triggers", tmp_path / "triggers.npz")
    assert project.mark(strength=1, triggers="t")[0].trigger_accuracy < 1
    assert project.mark(strength=1, triggers="t", dataset="d")[0].trigger_accuracy == 1


def test_answers_find_the_copy_whatever_options_the_claimant_gives(project, taught, files):
    original = project.sources["model"][0]
    _, copy = project.mark(strength=0.3, probes="p")
    project.mark(strength=0.3, probes="p")
    leak, other = project.trace(copy).matches
    assert leak.scores["answers"] > leak.threshold > abs(other.scores["answers"])

    project.use(original, "original", architecture="mlp", activation="relu", mean=(0.3,))
    assert project.trace(copy).matches == (leak, other)
    # Nor can the same bytes bring another network with them, as the one shard of a folder.
    shard = NamedFile("model-1.safetensors", original[0].path)
    index = json.dumps({"weight_map": dict.fromkeys(load_file(shard.path), shard.name)})
    folder = [files.raw(b"{}", "config.json"), files.raw(index.encode(), "model.index.json"), shard]
    assert project.use(folder, "original").trace(copy).matches == (leak, other)
    project.fingerprints.probe_sets.clear()
    assert codes(project.trace(copy).warnings) == {"no_answers"}


@pytest.mark.parametrize("bias", [0, 3e38, math.nan])
def test_no_answers_that_a_suspect_gives_can_stop_its_trace(project, taught, files, bias):
    _, [copy] = project.mark(strength=0.3, probes="p")
    weights = load_file(copy.path)
    weights |= {
        "2.weight": 0 * weights["2.weight"],
        "2.bias": bias * torch.tensor([1, 1, 1, -1, 1.0]),
    }
    assert project.trace(files.safetensors(weights)).decision == "detected"


@pytest.mark.parametrize("norm", [1, 2, 3, "inf"])
def test_with_the_key_the_mark_goes_only_outside_the_radius(project, taught, norm):
    made, copy = project.mark(strength=0.3)
    certified = project.certify(copy, {"architecture": "mlp", "activation": "tanh"}, norm=norm)
    fields = {"attack": "subtract", "with_key": True, "fingerprint": made.fingerprint, "norm": norm}
    result = project.run("attack", **fields).result
    _, inside, outside = result.steps
    assert inside.distance == pytest.approx(0.99 * certified.radius, rel=1e-4)
    assert (inside.inside_certificate, outside.inside_certificate) == (True, False)
    assert result.before.score > inside.score >= result.threshold
    assert norm != 2 or outside.score < result.threshold


def test_attacks_that_have_no_key_show_the_score(project, taught):
    made, copy = project.mark(strength=0.3)
    project.use(copy, architecture="mlp", activation="tanh")
    fields = {"fingerprint": made.fingerprint, "test_dataset": "t"}
    hidden = project.run("attack", attack="disguise", **fields)
    [step], before = hidden.result.steps, hidden.result.before
    assert (step.test_accuracy, before.score) == (before.test_accuracy, pytest.approx(made.score))
    assert abs(step.score) < 4

    [step] = project.run("attack", attack="subtract", amount=1, **fields).result.steps
    smaller = [torch.linalg.svdvals(load_file(copy[0].path)[name]) for name in MATRICES]
    wanted = torch.cat([each[math.ceil(len(each) / 2) :] for each in smaller]).norm()
    assert (step.distance, step.score < before.score) == (
        pytest.approx(float(wanted), rel=1e-4),
        True,
    )
    assert project.trace(hidden.products["model"].files).matches[0].view.startswith("aligned")


@on_each_device
def test_a_copy_is_repaired_attacked_and_traced_on_any_device(project, taught, device):
    project.device = torch.device(device)
    made, copy = project.mark(strength=0.3, dataset="d", test_dataset="t", probes="p", epochs=1)
    assert made.accuracy_after == pytest.approx(taught(copy[0]), abs=0.005)
    for fields in ({"attack": "disguise"}, {"attack": "subtract", "with_key": True, "amount": 0.5}):
        project.use(copy, architecture="mlp", activation="tanh")
        attacked = project.run("attack", fingerprint=made.fingerprint, **fields).products["model"]
        [match] = project.trace(attacked.files).matches
        assert (match.decision, "answers" in match.scores) == ("detected", True)


def test_no_file_that_we_write_names_us(project, taught):
    made, copy = project.mark(strength=0.3)
    project.use(copy, architecture="mlp", activation="tanh")
    [pruned] = (
        project.run("attack", attack="prune", fingerprint=made.fingerprint).products["model"].files
    )
    with safe_open(pruned.path, "pt") as opened:
        assert opened.metadata()
    assert b"certmark" not in pruned.path.read_bytes() + copy[0].path.read_bytes()
