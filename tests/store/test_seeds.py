"""A question keeps its first seed, and no other question gets it. On SQLite and on Postgres."""

import hashlib
import hmac
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import permutations

import pytest
from sqlalchemy import delete, select

from certmark_core.schemas.datasets import DatasetOptions
from certmark_core.schemas.jobs import parse_spec
from certmark_core.schemas.models import ModelOptions
from certmark_core.schemas.reading import ReadUpload
from certmark_store import api_keys, jobs, public_keys
from certmark_store.api_keys import Caller
from certmark_store.blobs import StoredFile
from certmark_store.errors import ConflictError
from certmark_store.heartbeat import Heartbeat
from certmark_store.tables import Certificate, Job, QuestionSeed, new_id

WATERMARK = {"kind": "certify_watermark", "require": {"ownership_radius": 0.1}}
INPUTS = {"kind": "certify_inputs", "epsilon": 0.1, "require": {"accuracy": 0.5}}
OWNERSHIP = {"kind": "verify_ownership"}


class Project:
    """Each question is asked about new uploads, so no two requests share an id."""

    def __init__(self, database, name="default"):
        self.database = database
        with database.write() as session:
            self.id = api_keys.ensure_project(session, name)

    def upload(self, kind, files, options):
        stored = [
            StoredFile(name=name, sha256=hashlib.sha256(content).hexdigest(), size=1, key=name)
            for name, content in files.items()
        ]
        new = jobs.NewUpload(id=new_id(kind), kind=kind, name=None, files=stored, options=options)
        with self.database.write() as session:
            return jobs.insert_upload(session, self.id, new).id

    def spec(self, fields, model=None, data=None, options=None, data_options=None, added=None):
        options = ModelOptions(**options or {}).model_dump(mode="json") | (added or {})
        data_options = DatasetOptions(**data_options or {}).model_dump(mode="json")
        data_field = "dataset" if fields["kind"] == "certify_inputs" else "triggers"
        ids = {
            "model": self.upload("model", model or {"model.pt": b"weights"}, options),
            data_field: self.upload("dataset", data or {"data.npz": b"rows"}, data_options),
        }
        return parse_spec(fields | ids)

    def enqueue(self, spec, secret=None):
        with self.database.write() as session:
            return jobs.enqueue(session, self.id, spec, secret)

    def seed(self, fields, **uploads):
        return self.enqueue(self.spec(fields, **uploads)).seed

    def certificate(self, noise_std, **fields):
        spec = self.spec(WATERMARK | fields)
        with self.database.write() as session:
            job = jobs.enqueue(session, self.id, spec)
            job.result = {"noise": "gaussian", "norm": spec.norm, "noise_std": noise_std}
            key = public_keys.remember(session, "key", "pem", own=True)
            row = {"project_id": self.id, "job_id": job.id, "envelope": b"", "key_id": key.id}
            session.add(made := Certificate(id=new_id("certificate"), **row))
        return made.id


@pytest.fixture
def project(database):
    return Project(database)


def questions(database):
    with database.read() as session:
        return session.scalars(select(QuestionSeed.question)).all()


@pytest.mark.parametrize("fields", [WATERMARK, INPUTS, OWNERSHIP], ids=lambda each: each["kind"])
def test_the_same_bytes_under_other_ids_and_names_keep_their_seed(project, fields):
    renamed = {"model": {"other.pt": b"weights"}, "data": {"other.npz": b"rows"}}
    assert project.seed(fields) == project.seed(fields) == project.seed(fields, **renamed)


def test_another_spelling_is_the_same_question(project):
    first = project.seed(WATERMARK)
    for spelling in (
        {"noise_std": "auto"},
        {"norm": "l2"},
        {"samples": 1000, "stop_early": True},
        {"callback_url": "https://example.org/done"},
    ):
        assert project.seed(WATERMARK | spelling) == first, spelling
    for option in ({"activation": "relu"}, {"input_shape": (4,)}, {"checkpoint_key": "model"}):
        assert project.seed(WATERMARK, options=option) == first, option
    assert project.seed(OWNERSHIP | {"significance": 1e-3}) == project.seed(OWNERSHIP)
    assert project.seed(INPUTS, options={"input_range": (-0.0, 1)}) == project.seed(INPUTS)
    for fields in (WATERMARK, OWNERSHIP):
        assert project.seed(fields, options={"input_range": (0, 2)}) == project.seed(fields)
    assert project.seed(WATERMARK, added={"a_newer_option": None}) == first
    spelled_out = {"require": {"accuracy": 0.5, "radius": 0.1}}
    assert project.seed(INPUTS | spelled_out) == project.seed(INPUTS)


def test_smoothing_keeps_its_seed_even_with_no_requirement(project):
    asked = {"kind": "certify_inputs", "epsilon": 0.1, "method": "smoothing", "noise_std": 0.25}
    first = project.seed(asked)
    for spelling in ({}, {"samples": 1000, "alpha": 0.001}, {"attack": True}, {"device": "cpu"}):
        assert project.seed(asked | spelling) == first, spelling
    assert project.seed(asked, options={"input_range": "none"}) == first
    assert project.seed(INPUTS | {"method": "bounds"}) == project.seed(INPUTS)

    changes = ({"noise_std": 0.26}, {"samples": 999}, {"alpha": 0.01}, {"limit": 5}, {"norm": 2})
    others = [project.seed(asked | change) for change in changes]
    others.append(project.seed(asked, model={"model.pt": b"fitted to the draws"}))
    others.append(project.seed(asked, data={"data.npz": b"fitted to the draws"}))
    assert len({first, *others}) == 1 + len(others)


def test_a_seed_is_never_given_to_another_question(project, database):
    control = project.upload("dataset", {"control.npz": b"ordinary"}, {})
    seeds = [
        project.seed(WATERMARK),
        project.seed(INPUTS),
        project.seed(OWNERSHIP),
        Project(database, "other").seed(WATERMARK),
        project.seed(WATERMARK, model={"model.pt": b"fitted to the draws"}),
        project.seed(WATERMARK, data={"data.npz": b"other rows"}),
        project.seed(WATERMARK, model={"model.pt": b"rows"}, data={"data.npz": b"weights"}),
        project.seed(WATERMARK, options={"mean": (0.5,)}),
        project.seed(WATERMARK, options={"mean": (0.5000001,)}),
        project.seed(WATERMARK, data_options={"header": False}),
        project.seed(WATERMARK | {"control": control}),
        project.seed(WATERMARK | {"noise_std": 0.1}),
        project.seed(WATERMARK | {"samples": 1000}),  # It does not stop early.
        project.seed(WATERMARK | {"parameters": ["fc1.*"]}),
        project.seed(WATERMARK | {"require": {"ownership_radius": 0.2}}),
    ]
    assert len(set(seeds)) == len(seeds)


def test_among_several_files_the_names_count_and_their_order_does_not(project):
    first = project.seed(INPUTS, data={"train.csv": b"1", "test.csv": b"2"})
    assert project.seed(INPUTS, data={"test.csv": b"2", "train.csv": b"1"}) == first
    assert project.seed(INPUTS, data={"train.csv": b"2", "test.csv": b"1"}) != first


@pytest.mark.parametrize(
    ("field", "names"),
    [
        ("model", ("a.onnx", "0/w", "1/w", "2\\w")),
        ("model", ("a.onnx", "w", "old/w", "v")),
        ("data", ("y", "x", "x.zip", "x.zip.zip")),
    ],
)
def test_each_way_to_deal_the_same_contents_among_names_has_its_own_seed(project, field, names):
    ways = [(b"first", *rest) for rest in permutations((b"1", b"2", b"3"))]
    seeds = {project.seed(INPUTS, **{field: dict(zip(names, way, strict=True))}) for way in ways}
    assert len(seeds) == len(ways)


def test_a_zip_suffix_on_a_data_files_name_buys_no_seed(project):
    ends = ("", ".zip", ".zip.zip")
    assert len({project.seed(INPUTS, data={f"x{e}": b"1", "x.y": b"2"}) for e in ends}) == 1


def test_a_models_file_names_count_only_where_they_tell_its_files_apart(project):
    def seed(*names):
        return project.seed(WATERMARK, model={n: bytes([at]) for at, n in enumerate(names)})

    assert seed("a.pt2", "a.safetensors") == seed("b.pt2", "b.safetensors")
    assert seed("a.onnx", "w", "v") == seed("b.onnx", "w", "v") != seed("a.onnx", "v", "w")
    assert seed("a.onnx", "w", "v") == seed("a.onnx", "0/w", "v") == seed("a.onnx", "1\\w", "v")


@pytest.mark.parametrize("fields", [WATERMARK, OWNERSHIP], ids=lambda each: each["kind"])
def test_only_the_files_that_a_loader_reads_count_in_a_folder(project, fields):
    folder = {"model.safetensors": b"w", "config.json": b"c", "preprocessor_config.json": b"p"}
    first = project.seed(fields, model=folder)
    for idle in ({"README.md": b"1"}, {"README.md": b"2"}, {"notes": b"1", "old/vocab.txt": b"v"}):
        assert project.seed(fields, model=folder | idle) == first, idle
    others = [
        project.seed(fields, model=folder | {name: b"new"}) for name in (*folder, "vocab.txt")
    ]
    assert len({first, *others}) == 5


def test_neither_noise_nor_options_buy_an_ownership_test_a_seed(project):
    def citing(*noise, **fields):
        return project.seed(OWNERSHIP | {"certificate": project.certificate(*noise, **fields)})

    seeds = {project.seed(OWNERSHIP), citing(0.1), citing(0.1, norm=2.5), citing(0.2)}
    for option in ({"mean": (0,)}, {"mean": (0,) * 32}, {"std": (1,)}, {"output": "logit"}):
        seeds.add(project.seed(OWNERSHIP, options=option))
    assert len(seeds) == 1
    seeds.add(project.seed(OWNERSHIP, model={"model.pt": b"another suspect"}))
    seeds.add(project.seed(OWNERSHIP, data={"data.npz": b"other triggers"}))
    assert len(seeds) == 3


def seed_once_read(project, database, spec, data, ending, is_read_first):
    def read(session):
        reading = ReadUpload(dataset=data)
        job = jobs.enqueue(session, project.id, reading, reads=data)
        jobs.succeed(session, job, ending)

    with database.write() as session:
        if is_read_first:
            read(session)
        job = jobs.submit(session, Caller(project.id, "owner", "key"), spec, None, 10)
    with database.write() as session:
        if not is_read_first:
            read(session)
        return session.get_one(Job, job.id).seed


@pytest.mark.parametrize("is_read_first", [True, False])
def test_committed_triggers_keep_their_seed_in_another_file(project, database, is_read_first):
    def seed(content, digest):
        spec = project.spec(OWNERSHIP, data={"triggers.npz": content})
        ending = jobs.Ending(result={"info": {}, "seal": {"digest": digest, "envelope": "signed"}})
        return seed_once_read(project, database, spec, spec.triggers, ending, is_read_first)

    assert seed(b"zip", "a") == seed(b"zip with a comment", "a") != seed(b"other labels", "b")


@pytest.mark.parametrize("is_read_first", [True, False])
@pytest.mark.parametrize(("columns", "count"), [(None, 1), (["a", "b"], 3)])
def test_feature_names_count_only_beside_named_columns(
    project, database, is_read_first, columns, count
):
    def seed(names):
        spec = project.spec(INPUTS, options={"feature_names": names})
        ending = jobs.Ending(result={"info": {"feature_names": columns}, "seal": None})
        return seed_once_read(project, database, spec, spec.dataset, ending, is_read_first)

    seeds = {seed(names) for names in (None, ("a", "b"), ("b", "a"))}

    with database.read() as session:
        stored = session.scalars(select(QuestionSeed.seed)).one()
    # A published seed must not tell which draws another order of the columns would get.
    assert (len(seeds), stored in seeds) == (count, columns is None)


def test_a_models_options_count_as_they_took_effect(project, database):
    """Whether the model is read before the job is submitted or after, and in a new database."""

    def seed(options, **found):
        (same,) = {once(options, found, is_read_first) for is_read_first in (True, False)}
        return same

    def once(options, found, is_read_first):
        with database.write() as session:
            session.execute(delete(QuestionSeed))
        spec = project.spec(WATERMARK, options=options)
        info = {"architecture": None, "activation": None, "input_shape": [4]} | found

        def read(session):
            job = jobs.enqueue(session, project.id, ReadUpload(model=spec.model), reads=spec.model)
            jobs.succeed(session, job, jobs.Ending(result={"info": info, "seal": None}))

        with database.write() as session:
            if is_read_first:
                read(session)
            job = jobs.submit(
                session, Caller(project.id, "owner", "key"), spec, None, 100, b"secret"
            )
        with database.write() as session:
            if not is_read_first:
                read(session)
            return session.get_one(Job, job.id).seed

    idle = [{"checkpoint_key": "a"}, {"architecture": "mlp"}, {"input_shape": (4,)}, {}]
    assert len({seed(each, fixes_input_shape=True) for each in idle}) == 1
    mlp = {"architecture": "mlp"}
    assert seed(mlp | {"activation": "relu"}, **mlp, activation="relu") == seed(mlp, **mlp)
    assert seed(mlp | {"checkpoint_key": "b"}, **mlp, plainest_key="") == seed(mlp, **mlp)
    chosen = [
        seed(mlp, **mlp),
        seed(mlp | {"checkpoint_key": "a"}, **mlp),
        seed(mlp | {"activation": "tanh"}, **mlp, activation="tanh"),
        seed({"input_shape": (1, 4)}, input_shape=[1, 4]),
        seed({"input_shape": (2, 2)}, input_shape=[2, 2]),
    ]
    assert len(set(chosen)) == len(chosen)


def test_a_test_that_waited_for_its_triggers_takes_the_device_of_their_first(project, database):
    def device_after_reading(content, asked):
        spec = project.spec(OWNERSHIP | {"device": asked}, data={"triggers.npz": content})
        ending = jobs.Ending(result={"info": {}, "seal": {"digest": "a", "envelope": "signed"}})
        with database.write() as session:
            job = jobs.submit(session, Caller(project.id, "owner", "key"), spec, None, 10)
            assert job.device == asked  # So far nothing shows that the question is an old one.
        with database.write() as session:
            reading = ReadUpload(dataset=spec.triggers)
            jobs.succeed(
                session, jobs.enqueue(session, project.id, reading, reads=spec.triggers), ending
            )
            return session.get_one(Job, job.id).device

    tries = ((b"zip", "cuda"), (b"with a comment", "cpu"), (b"with another", None))
    assert [device_after_reading(*each) for each in tries] == ["cuda"] * 3


def test_a_job_with_no_verdict_draws_afresh_and_leaves_no_entry(project, database):
    for fields in ({"kind": "certify_watermark"}, WATERMARK | {"seed": 1}):
        assert project.seed(fields) != project.seed(fields)
    assert questions(database) == []


def test_a_first_seed_follows_from_the_secret_the_project_and_the_question(project, database):
    seed = project.enqueue(project.spec(INPUTS), b"secret").seed

    (question,) = questions(database)
    expected = hmac.digest(b"secret", f"{question} default".encode(), "sha256")
    assert int(seed) == int.from_bytes(expected[:16])
    assert project.enqueue(project.spec(INPUTS), b"after a rotation").seed == seed
    other = Project(database, "other")
    assert other.enqueue(other.spec(INPUTS), b"secret").seed != seed
    no_verdict = project.spec({"kind": "certify_watermark"})
    assert len({project.enqueue(no_verdict, b"secret").seed for _ in range(2)}) == 2


def test_repacking_unread_triggers_buys_no_seed_on_a_new_database(project, database):
    def seed(**uploads):
        with database.write() as session:
            session.execute(delete(QuestionSeed))
        return project.enqueue(project.spec(OWNERSHIP, **uploads), b"secret").seed

    repacked = seed(data={"data.npz": b"rows, and a comment"})
    assert seed() == repacked != seed(model={"model.pt": b"another suspect"})


def test_racing_submissions_get_one_seed(project, database):
    specs, ready = [project.spec(WATERMARK) for _ in range(4)], threading.Barrier(4)

    def ask(spec):
        ready.wait()
        return project.enqueue(spec).seed

    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(ask, specs))) == 1
    assert len(questions(database)) == 1


def test_a_seed_that_was_stored_under_a_folders_own_name_is_kept(project, database):
    data = {"cats.zip": b"1", "dogs.zip": b"2"}
    stored = "afe24c88161320863216442616e344512ac659a84562fa9b226a044c87225673"
    with database.write() as session:
        session.add(QuestionSeed(project_id=project.id, question=stored, seed="7"))

    assert project.seed(INPUTS, data=data) == "7"
    assert project.seed(INPUTS, data={"cats": b"1", "dogs": b"2"}) == "7"


def test_stored_questions_keep_their_digests(project, database):
    """If this fails, an upgrade gives every old question a second seed. Default to None instead."""
    first = "11376c3e0efc668d6df2951d1f8aaf0abe121ecadb769aead7c328381fb33fc5"
    with database.write() as session:
        session.add(QuestionSeed(project_id=project.id, question=first, seed="7"))
    assert project.seed(OWNERSHIP) == project.seed(OWNERSHIP, options={"std": (1,)}) == "7"
    for fields in (WATERMARK, INPUTS):
        project.seed(fields)
    stored = " ".join(sorted(digest[:16] for digest in questions(database) if digest != first))
    assert stored == "5279307cb6554f61 a46aba2811c18f7e e28bbbcb2a2db46f"


def test_another_device_buys_no_second_try(project, database):
    def device_for(asked, **fields):
        return project.enqueue(project.spec(WATERMARK | fields | {"device": asked})).device

    (gpu := Heartbeat(database, "cuda", 2, 600)).beat()
    assert [device_for(asked) for asked in ("cpu", None, "cpu")] == ["cpu"] * 3
    assert device_for(None, alpha=0.01) is None
    for asked, fields in (("cuda", {}), ("cpu", {"alpha": 0.01})):
        with pytest.raises(ConflictError, match="Leave `device` out"):
            device_for(asked, **fields)

    assert device_for("cuda", alpha=0.02) == device_for(None, alpha=0.02) == "cuda"
    gpu.stop()
    assert (device_for(None, alpha=0.02), device_for("cpu", alpha=0.01)) == ("cuda", "cpu")
    with pytest.raises(ConflictError):
        device_for("cpu", alpha=0.02)
