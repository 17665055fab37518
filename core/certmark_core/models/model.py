"""A model once read, and the cache that keeps it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from certmark_core.graph.cache import load_graph, save_graph
from certmark_core.graph.graph import Graph
from certmark_core.schemas.models import ModelInfo


@dataclass(frozen=True)
class Model:
    graph: Graph
    info: ModelInfo

    def save(self, folder: Path) -> None:
        save_graph(self.graph, folder)
        (folder / "info.json").write_text(self.info.model_dump_json(), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        info = ModelInfo.model_validate_json((folder / "info.json").read_bytes())
        return cls(load_graph(folder), info)
