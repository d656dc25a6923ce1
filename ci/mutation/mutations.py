"""The small changes that can be made to a module's source, and a seeded order in which to try them."""

import ast
import copy
import itertools
import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_RELATIONS = {
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt, ast.GtE),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt, ast.LtE),
    ast.Eq: (ast.NotEq, ast.GtE),
    ast.NotEq: (ast.Eq, ast.Gt),
}
_CONNECTIVES = {ast.And: ast.Or, ast.Or: ast.And, ast.BitAnd: ast.BitOr, ast.BitOr: ast.BitAnd}
_DIVISIONS = {ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv}
_EXTREMES = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum", "amax": "amin"}
_TAKE_BOUNDS = {"range", "arange", "slice", "clamp", *_EXTREMES} - {"amax"}
_LOOKALIKES = {"q": "k", "k": "q", "kv": "q", "start": "stop", "stop": "start", "starts": "ends", "ends": "starts"}
# Methods that keep the shape. Casts are not among them: leaving one out changes the rounding, and not the formula.
_STEPS = {
    *("abs", "clamp", "exp", "exp2", "floor", "log", "masked_fill", "masked_fill_", "maximum", "minimum"),
    *("reciprocal", "relu", "round", "sigmoid", "tanh", "where"),
}


@dataclass(frozen=True)
class Mutation:
    """Puts the source `after` in place of one node, which is the `node`-th that `ast.walk` yields."""

    kind: str
    node: int
    line: int
    column: int
    before: str
    after: str

    def applied(self, source: str) -> ast.Module:
        tree = ast.parse(source)
        old = next(itertools.islice(ast.walk(tree), self.node, None))
        new = ast.parse(self.after).body[0] if isinstance(old, ast.stmt) else _expression(self.after)

        class Replace(ast.NodeTransformer):
            def visit(self, node: ast.AST) -> ast.AST:
                return new if node is old else self.generic_visit(node)

        return Replace().visit(tree)


def mutations(source: str) -> list[Mutation]:
    """Lists every mutation of the source. One that is of two kinds counts as the first."""
    tree = ast.parse(source)
    spared = {id(x) for root in _no_computation(tree) for x in ast.walk(root)}
    in_index = {id(x) for node in ast.walk(tree) if isinstance(node, ast.Subscript) for x in ast.walk(node.slice)}
    in_index -= {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Attribute)}  # not the x of x.shape
    in_index -= {id(node.func) for node in ast.walk(tree) if isinstance(node, ast.Call)}
    bounds = {id(x) for node in ast.walk(tree) for x in _bounds_in(node)}
    found: dict[tuple[int, str], Mutation] = {}
    for number, node in enumerate(ast.walk(tree)):
        if id(node) in spared or not isinstance(node, ast.expr | ast.stmt):
            continue
        by_kind = {
            "comparison": _comparisons(node),
            "bound": _bounds(node, id(node) in bounds),
            "index": _indices(node, id(node) in in_index),
            "constant": _constants(node),
            "dropped term": _dropped(node),
        }
        for kind, afters in by_kind.items():
            for after in afters:
                mutation = Mutation(kind, number, node.lineno, node.col_offset, ast.unparse(node), after)
                found.setdefault((number, after), mutation)
    return list(found.values())


def shuffled(candidates: Iterable[Mutation], seed: str) -> list[Mutation]:
    """Returns the mutations in a random order in which the kinds take turns, for as long as each lasts."""
    rng, by_kind = random.Random(seed), {}
    for mutation in candidates:
        by_kind.setdefault(mutation.kind, []).append(mutation)
    queues = [rng.sample(by_kind[kind], len(by_kind[kind])) for kind in sorted(by_kind)]
    return [mutation for turn in itertools.zip_longest(*queues) for mutation in turn if mutation]


def _no_computation(tree: ast.Module) -> Iterator[ast.AST]:
    """Yields annotations, defaults, devices, dtypes, and the refusals of invalid arguments."""
    for node in ast.walk(tree):
        if isinstance(node, ast.arguments | ast.AnnAssign) or _name(node) in ("device", "dtype"):
            yield node
        elif isinstance(node, ast.FunctionDef) and node.returns:
            yield node.returns
        elif isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise):
            yield node


def _comparisons(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Compare):
        yield from (_with(node, ops=[other(), *node.ops[1:]]) for other in _RELATIONS.get(type(node.ops[0]), ()))
    elif isinstance(node, ast.BoolOp | ast.BinOp | ast.AugAssign) and type(node.op) in _CONNECTIVES:
        yield _with(node, op=_CONNECTIVES[type(node.op)]())


def _bounds_in(node: ast.AST) -> list[ast.expr]:
    """Returns the children that are the ends of a slice, a range or a clamp, or the limit of a comparison."""
    if isinstance(node, ast.Slice):
        return [x for x in (node.lower, node.upper) if x]
    if isinstance(node, ast.Call) and _name(node.func) in _TAKE_BOUNDS:
        return [*node.args, *(x.value for x in node.keywords if x.arg in _EXTREMES)]
    return node.comparators if isinstance(node, ast.Compare) and type(node.ops[0]) in _RELATIONS else []


def _bounds(node: ast.AST, is_bound: bool) -> Iterator[str]:
    if is_bound and not isinstance(node, ast.Starred | ast.GeneratorExp):
        yield from _off_by_one(node)
    if isinstance(node, ast.Name | ast.Attribute) and _name(node) in _EXTREMES:
        yield _with(node, **{"id" if isinstance(node, ast.Name) else "attr": _EXTREMES[_name(node)]})


def _indices(node: ast.AST, in_index: bool) -> Iterator[str]:
    if in_index and isinstance(node, ast.Constant) and type(node.value) is int:
        yield from _off_by_one(node)
    elif in_index and isinstance(node, ast.Name):
        yield from ("0", *_off_by_one(node))
    elif isinstance(node, ast.BinOp) and type(node.op) in _DIVISIONS:
        yield _with(node, op=_DIVISIONS[type(node.op)]())
    elif isinstance(node, ast.Attribute) and node.attr in _LOOKALIKES:
        yield _with(node, attr=_LOOKALIKES[node.attr])
    elif isinstance(node, ast.Call) and _name(node.func) == "arange":
        yield from _off_by_one(node)


def _constants(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        yield from _off_by_one(node)
    elif isinstance(node, ast.Constant) and type(node.value) is float:
        yield from (repr(x) for x in ((2 * node.value, 1.01 * node.value) if node.value else (1.0,)))
    elif isinstance(node, ast.Attribute) and node.attr == "inf":
        yield from ("0.0", "10000.0")


def _dropped(node: ast.AST) -> Iterator[str]:
    kept: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        commutes = isinstance(node.op, ast.Add | ast.Mult | ast.BitAnd | ast.BitOr)
        kept = [] if isinstance(node.op, ast.MatMult) else [node.left, node.right] if commutes else [node.left]
    elif isinstance(node, ast.BoolOp):
        kept = node.values
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        kept = [node.operand]
    elif isinstance(node, ast.IfExp):
        kept = [node.body, node.orelse]
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _STEPS:
        kept = [node.func.value]
    elif (
        isinstance(node, ast.AugAssign)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call))
        or (isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Subscript))
    ):
        yield "pass"
    yield from map(ast.unparse, kept)


def _off_by_one(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        return [str(node.value + 1), str(node.value - 1)]
    return [ast.unparse(_expression(f"({ast.unparse(node)}) {sign} 1")) for sign in "+-"]


def _with(node: ast.AST, **fields: object) -> str:
    """Returns the source of the node with other fields."""
    other = copy.copy(node)
    vars(other).update(fields)
    return ast.unparse(other)


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body
