"""A random program under construction, and the conditions under which it is called."""

import linecache
import random

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fuserope.kernels.target import interpreting

from fuzz.calls import draw_calls

FLOATS = ["torch.float32"] * 3 + ["torch.bfloat16"] * 3 + ["torch.float16"] * 2 + ["torch.float64"]
CONSTANTS = ["0.5", "2", "-1", "0.0", "-0.0", "0", "1", "1.0", "True", "0.1", "1e-40", "1e39"]
CONSTANTS += ["70000.0", "16777217"]
NUMBERS = [*CONSTANTS, "2**40+1", "float('inf')", "float('nan')", "s", "s", "n", "z", "z"]
NUMBERS += ["q.shape[2]"]
PARAMETERS = "q, k, cos, sin, w, z, cache, pos, inv, cu, s, n"
MODES = [
    "with torch.no_grad():",
    "with torch.enable_grad():",
    "with torch.autocast(DEV, torch.bfloat16):",
    "with torch.autocast(DEV, enabled=False):",
]
CALLERS = """class Model(torch.nn.Module):
    def forward(self, {parameters}):
        {held}
        return {call}
"""


@torch.library.custom_op("fuzz::use", mutates_args=())
def use(x: torch.Tensor, n: int) -> torch.Tensor:
    return x.new_empty(x.shape).copy_(x + n)


@torch.library.custom_op("fuzz::bump", mutates_args=("x",))
def bump(x: torch.Tensor) -> None:
    x.add_(1)


use.register_fake(lambda x, n: x.new_empty(x.shape))


class Program:
    """Depends on its seed alone. `body` writes its lines through `do` and `let`."""

    def __init__(self, seed, body, device):
        r = self.r = random.Random(seed)
        self.seed, self.device = seed, device
        self.lines, self.names, self.kept, self.count = [], [], [], 0
        self.D = r.choice([2, 4, 8, 8, 12, 16, 16, 32, 64, 128])
        usual = r.choice(FLOATS)
        self.types = {
            name: eval(usual if r.random() < 0.75 else r.choice(FLOATS))
            for name in ("q", "k", "cos", "w", "z", "cache")
        }
        self.noise = r.choice([0, 0.05, 0.1, 0.2])
        self.dynamic = r.choice([False, False, None, True, True])
        self.mode = r.choice([None, "reduce-overhead"])
        self.calls = draw_calls(r, self.dynamic, replays=bool(self.mode))
        training = self.calls[0].outer == "train"
        self.reentrant = r.choice(
            [None, None, False, False, True] if training else [None] * 19 + [False]
        )
        """How the program is checkpointed. None if it is not."""
        self.dropout = r.choice([0, 0.3] if training else [0] * 4 + [0.3])
        self.in_module = r.random() < 0.5
        """Whether `w` is a module's parameter, which Dynamo guards less than an argument."""
        self.layout = r.choice(["plain", "plain", "bshd", "packed", "offset", "gaps"])
        self.special = r.random() < 0.5 and not training
        self.positions = r.choice(["plain"] * 4 + ["negative", "int32", "duplicate"])
        if self.positions == "duplicate" and device != "cpu":  # eager's own result would vary
            self.positions = "plain"
        self.shapes = None
        """From a call's sizes to the shape of each input, if those are not RoPE's."""
        self.layouts, self.static = {}, {}
        """For some of those inputs, a key of `LAYOUTS`, and the dimension that is marked static."""
        self.spacing = 40
        """One in so many elements is special."""
        self.has_classes = self.large = self.low_thresholds = False
        self.autocast, self.has_indices = None, True
        body(self)
        self.source = "\n    ".join([f"def f({PARAMETERS}):", *self.lines]) + "\n" + self._callers()

    def __str__(self):
        about = f"dynamic={self.dynamic} mode={self.mode} {self.layout} D={self.D}"
        about += f" pos={self.positions} special={self.special} {self.types}"
        about += f" {self.layouts} static={self.static} low_thresholds={self.low_thresholds}"
        shapes = [self.shapes(*call.sizes)["q"] for call in self.calls] if self.shapes else []
        about += f" q={shapes}" * bool(shapes)
        return "\n".join([about, *map(str, self.calls), self.source])

    def _callers(self):
        call = f"f({PARAMETERS})"
        if self.reentrant is not None:
            call = f"checkpoint(f, {PARAMETERS}, use_reentrant={self.reentrant})"
        held = "w = self.w" if self.in_module else "pass"
        return CALLERS.format(parameters=PARAMETERS, held=held, call=call)

    def module(self):
        """A new one, with code that Dynamo has not seen."""
        name = f"<fuzz {self.seed}>"
        scope = dict(torch=torch, F=F, use=use, bump=bump, checkpoint=checkpoint)
        scope |= dict(DEV=self.device, __name__="fuzzed")
        linecache.cache[name] = (len(self.source), None, self.source.splitlines(True), name)
        exec(compile(self.source, name, "exec"), scope)
        return scope["Model"]()

    def draw_conditions(self, layouts):
        """For rows and images, which get other kernels and passes when they are large.

        Small ones get those too if the thresholds are low. `layouts` are the kind's own.
        """
        r = self.r
        self.large = r.random() < 0.25 and not interpreting()
        self.low_thresholds = not self.large and r.random() < 0.7
        self.noise /= 2
        self.autocast = r.choice([None] * 8 + ["torch.bfloat16", "torch.float16"])
        if r.random() < 0.7:
            self.types = dict.fromkeys(self.types, self.types["q"])
        layouts = ["plain"] * 6 + ["offset", "gaps", "padded", *layouts]
        usual = r.choice(layouts)
        self.layouts = {name: usual if r.random() < 0.8 else r.choice(layouts) for name in "qk"}

    def end(self, results):
        self.lines.append(f"return {', '.join(dict.fromkeys([*results, *self.kept]))},")
        if self.autocast:
            inner = [f"    {line}" for line in self.lines]
            self.lines = [f"with torch.autocast(DEV, {self.autocast}):", *inner]

    def do(self, line):
        if self.r.random() < self.noise / 4:
            self.lines.append(self.r.choice(MODES))
            line = "    " + line
        self.lines.append(line)
        if self.r.random() < self.noise:
            self.disturb()

    def let(self, text):
        self.count += 1
        name = f"t{self.count}"
        self.names.append(name)
        self.do(f"{name} = {text}")
        return name

    def maybe_dropped(self, x):
        if self.r.random() >= self.dropout:
            return x
        return self.let(f"F.dropout({x}, {self.r.choice([0.1, 0.5])})")

    def disturb(self):
        r = self.r
        x = r.choice(self.names[-5:] * 2 + self.names + ["q", "k", "cos", "sin", "w", "z", "cache"])
        self.count += 1
        keep = f"o{self.count}"
        line = r.choice(
            [
                f"{x}.mul_(2)",
                f"{x}.add_(1)",
                f"{x}[..., :1].zero_()",
                f"{x}.neg_()",
                f"{x}.detach().mul_(0.5)",
                f"{x}.data.add_(1)",
                f"{x}.copy_({x}.flip(-1))",
                f"torch.mul({x}, 3, out={x})",
                f"{x}.uniform_()",
                f"torch._foreach_mul_([{x}], 2.0)",
                f"bump({x})",
                f"{x}.unsqueeze_(0).squeeze_(0)",
                f"{x}[..., ::2] = 1",
                f"F.relu({x}, inplace=True)",
                f"{x}.masked_fill_({x} > 0, 2)",
                f"{keep} = {x}",
                f"{keep} = {x}",
                f"{keep} = {x}[..., 1:]",
                f"{keep} = {x}.clone()",
                f"{keep} = {x}.sum()",
                f"{keep} = {x}.detach()",
                f"{keep} = torch.rand_like({x})",
                f"{keep} = F.dropout({x}, 0.5)",
                f"{keep} = {x}.contiguous()",
                f"{keep} = {x}.float()",
                f"{keep} = torch.ones_like({x})",
                f"{keep} = {x}.new_ones({x}.stride(0) + 1)",
                f"{keep} = {x}.flatten()",
                f"{keep} = use({x}.detach(), 1)",
                "pos.copy_(pos.flip(0))",
                "torch._dynamo.graph_break()",
            ]
        )
        self.lines.append(line)
        self.kept += [keep] * line.startswith(keep)
