"""The correct kernel that is mutated for each op, and how a mutant of it becomes a declared kernel."""

import ast
import importlib.util
import sys
import types
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernvet import kernels

from .mutations import Mutation

KERNEL = "mutant"  # its name in the module that is made for it
_FOLDER = Path(kernels.__file__).parent
_ONE_DTYPE = """
import dataclasses
from kernvet.verify.spec.marker import MARKER
setattr({kernel}, MARKER, dataclasses.replace(getattr({kernel}, MARKER), dtypes=({dtype!r},)))
"""
_WIDER = {"float": "double", "float32": "float64"}


@dataclass(frozen=True)
class Subject:
    module: str  # in kernels/; it is the one that is mutated
    declared_in: str  # in kernels/declared/
    kernel: str  # an expression in the names of both
    widens: bool = True  # False if it works on the bits of float32, and so cannot run in float64
    runs_on: str | None = None  # another module in kernels/, which does its arithmetic and must be widened with it
    large: Mapping[str, int] | None = None  # sizes at which it needs a second block, if drawn cases seldom have them

    @property
    def source(self) -> str:
        return _read(self.module)

    def program(self, mutation: Mutation | None, dtype: str | None = None) -> ast.Module:
        """Returns one module with the implementation, then its declaration. Only the former keeps its line numbers."""
        source = self.source
        own = mutation.applied(source) if mutation else ast.parse(source)
        parts = {
            name: own if name == self.module else ast.increment_lineno(ast.parse(_read(name)), source.count("\n"))
            for name in filter(None, (self.runs_on, self.module, f"declared.{self.declared_in}"))
        }
        included, body = [f"{kernels.__name__}.{name}" for name in parts], []
        for name, tree in zip(included, parts.values()):
            for node in tree.body:
                if isinstance(node, ast.ImportFrom):
                    relative, node.level = "." * node.level + (node.module or ""), 0
                    node.module = importlib.util.resolve_name(relative, name.rpartition(".")[0])
                if getattr(node, "module", None) not in included:
                    body.append(node)
        last = f"{KERNEL} = {self.kernel}" + (_ONE_DTYPE.format(kernel=KERNEL, dtype=dtype) if dtype else "")
        return ast.Module([*body, *ast.parse(last).body], [])


SUBJECTS = {
    "attention": Subject("tiled", "tiled", "tiled_attention"),
    "varlen_attention": Subject("tiled", "tiled", "tiled_varlen_attention"),
    "paged_attention": Subject("paged", "serving", "declare_paged(Paged(), tensors=ANY_CACHES)"),
    "block_sparse_attention": Subject("block_sparse", "serving", "tiled_block_sparse_attention", runs_on="tiled"),
    "sparse_mla": Subject(
        "sparse",
        "sparse",
        "torch_sparse_mla",
        large={"q_len": 530, "kv_len": 600, "topk": 500, "heads": 1, "head_dim": 64},
    ),
    "compressed_mla": Subject("compressed", "sparse", "torch_compressed_mla", runs_on="sparse"),
    "topk": Subject("topk", "indexer", "declare_topk(RadixTopK(), deterministic=True)", widens=False),
    "indexer": Subject(
        "indexer",
        "indexer",
        "torch_indexer",
        widens=False,
        large={"q_len": 100, "kv_len": 2700, "heads": 64, "head_dim": 8},
    ),
    "indexer_loss": Subject(
        "indexer_loss",
        "indexer",
        "torch_indexer_loss",
        large={"q_len": 300, "kv_len": 400, "topk": 250, "heads": 2, "head_dim": 64},
    ),
    "swiglu": Subject("swiglu", "swiglu", "fused_swiglu"),
    "swiglu_quant": Subject("swiglu_quant", "swiglu", "fused_swiglu_quant", widens=False),
    "rms_norm": Subject("rms_norm", "rms_norm", "fused_rms_norm"),
    "rope": Subject("rope", "rope", "fused_rope"),
    "cross_entropy": Subject("cross_entropy", "cross_entropy", "online_cross_entropy"),
    "token_cross_entropy": Subject("cross_entropy", "cross_entropy", "online_token_cross_entropy"),
    "merge_attention": Subject("merge", "merge", "fused_merge"),
    "gated_delta_rule": Subject("delta_rule", "delta_rule", "chunked_delta_rule"),
    "indexer_attention_loss": Subject("indexer_attention_loss", "indexer_attention_loss", "blocked_indexer_loss"),
}


def widened(program: ast.Module) -> ast.Module:
    """Changes every float32 in the program to float64."""
    for node in ast.walk(program):
        if isinstance(node, ast.Attribute):
            node.attr = _WIDER.get(node.attr, node.attr)
    return program


def load(program: ast.Module, name: str) -> types.ModuleType:
    """Runs the program as the module `name`, which is also its file name in frames."""
    module = sys.modules[name] = types.ModuleType(name)  # dataclasses look their module up
    exec(compile(program, name, "exec"), vars(module))
    return module


def _read(module: str) -> str:
    return _FOLDER.joinpath(*module.split(".")).with_suffix(".py").read_text()
