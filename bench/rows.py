"""The rows of the benchmark: what each one runs, and what it is held to."""

import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from figures import Figure, Rounds
from programs import Line, Programs

Side = Callable[[], list[Line]]  # runs a program once


@dataclass
class Row:
    measure: Callable[[Programs], Iterator[Figure]]
    compiles: tuple[str, ...] = ()  # peer commands whose kernels can be compiled ahead
    needs_package: bool = False


def in_turns(programs: Programs, *sides: Side) -> list[list[list[Line]]]:
    """Runs one side after the other, round after round. The result's indices are [side][line of output][round]."""
    rounds = [[side() for side in sides] for _ in range(programs.rounds)]
    return [[list(lines) for lines in zip(*runs, strict=True)] for runs in zip(*rounds, strict=True)]


def values(lines: list[Line], key: str = "ms_per_step") -> Rounds:
    return [line[key] for line in lines]


def our_step(programs: Programs, model: str, batch: int, more: str = "") -> Side:
    return partial(programs.ours, f"bench --model {model} --batch {batch} {more}")


def our_training_step(programs: Programs, model: str, batch: int, precision: str) -> Side:
    """The U-Net is no built-in model, and has a program of its own."""
    if model == "unet":
        return partial(programs.helper, "unet", f"{programs.device} {precision} {batch} 7")
    return our_step(programs, model, batch, f"--precision {precision}")


def steps_in_turns(programs: Programs, *sides: Side) -> list[list[Line]]:
    """For programs that print one line: [side][round]."""
    return [lines[0] for lines in in_turns(programs, *sides)]


def step_times(programs: Programs, *sides: Side) -> list[Rounds]:
    return [values(lines) for lines in steps_in_turns(programs, *sides)]


def step_pair(programs: Programs, ours: Side, peer: str) -> tuple[Rounds, Rounds]:
    our_ms, their_ms = step_times(programs, ours, partial(programs.peer, peer))
    return our_ms, their_ms


def ops_in_turns(programs: Programs, precision: str) -> Iterator[tuple[str, list[Line], list[Line]]]:
    """Each op's name, with our rounds and PyTorch's. Its "ms" is that of its faster mode."""
    sides = (
        partial(programs.ours, f"bench --ops --precision {precision}"),
        partial(programs.peer, f"time_ops.py --device {programs.device} --precision {precision}"),
    )
    ours, theirs = ({lines[0]["op"]: lines for lines in side} for side in in_turns(programs, *sides))
    for op, lines in ours.items():
        yield op, lines, [line | {"ms": min(line["eager"], line["compile"])} for line in theirs[op]]


def cliffs(precision: str, programs: Programs) -> Iterator[Figure]:
    for lines in in_turns(programs, partial(programs.ours, f"bench --cliffs --precision {precision}"))[0]:
        usual = [bound / 3 for bound in values(lines, "bound")]
        yield Figure("cliffs", f"{lines[0]['op']}, {precision}", values(lines, "ms"), usual, "the usual case", aim=3)


def by_hand(program: str, model: str, batch: int, precision: str, programs: Programs) -> Iterator[Figure]:
    built_in, *others = programs.helper(program, f"{programs.device} {precision} {batch} 31")
    for line in others:
        what = f"{model} with {line['name']}, batch {batch}, {precision}"
        for key, more, unit in ("ms_per_step", "", "ms"), ("peak_mib", ": peak memory", "MiB"):
            yield Figure("by-hand", what + more, [line[key]], [built_in[key]], "the built-in model", unit, aim=1.05)


def odd_widths(batch: int, precision: str, programs: Programs) -> Iterator[Figure]:
    lines = programs.helper("widths", f"{programs.device} {precision} {batch} 31")
    for odd, usual in zip(lines[::2], lines[1::2], strict=True):
        what = f"{odd['name']} channels, batch {batch}, {precision}"
        yield Figure("widths", what, values([odd]), values([usual]), f"{usual['name']} channels", aim=1.25)


def involution_in_pytorch(device: str, batch: int, precision: str, mode: str) -> Row:
    options = f"--device {device} --model rednet26 --batch {batch} --precision {precision} --mode {mode}"
    sides = f"time_fused_step.py {options}", f"time_step.py {options}"

    def measure(programs: Programs) -> Iterator[Figure]:
        ours, theirs = step_times(programs, *(partial(programs.peer, side) for side in sides))
        what = f"PyTorch's rednet26 with our involution, batch {batch}, {precision}"
        yield Figure("gains", what, ours, theirs, f"without it; both {mode}", aim=2)

    return Row(measure, sides if mode == "compile" else (), needs_package=True)


def training(folder: str, model: str, batch: int, steps: int) -> str:
    """A command that trains on noise of the model's usual shape, for three epochs of so many steps."""
    side, channels, classes = (28, 1, 10) if model == "mobilenet-small" else (224, 3, 1000)
    count, data = batch * steps, Path(tempfile.mkdtemp(dir=folder))
    pixels = os.urandom(batch * side * side * channels) * steps
    labels = struct.pack(f"<{count}q", *(i % classes for i in range(count)))
    for name, kind, shape, content in (
        ("x", "|u1", (count, side, side, channels), pixels),
        ("y", "<i8", (count,), labels),
    ):
        header = repr({"descr": kind, "fortran_order": False, "shape": shape}).ljust(117).encode() + b"\n"
        (data / f"{name}_train.npy").write_bytes(b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + content)
    return f"train --model {model} --data {data} --batch {batch} --lr 0.01 --mean 0.5 --std 0.3 --val-split 0 --no-save"


def median_epoch(batch: int, epochs: list[Line]) -> list[Line]:
    return [{"ms_per_step": 1e3 * batch / median(values(epochs, "images_per_second"))}]


# ---- On a GPU ----

# model: (batch, how many times faster than compiled PyTorch in bf16)
REFERENCE_GPU_STEPS = {
    "mobilenet": (256, 2),
    "mobilenet-small": (128, 2),
    "rednet26": (128, 5),
    "diracnet-28-4": (128, 1.45),
    "resnet18": (256, 1.55),
}
GPU_STEPS = REFERENCE_GPU_STEPS | {
    "mobilenetv2_100": (256, 3),
    "mobilenetv3_large_100": (256, 2.6),
    "mobilenetv3_small_100": (256, 2.6),
    "mobilenetv4_conv_small": (256, 2.2),
    "efficientnet_b0": (256, 2.5),
    "resnet50": (128, 1.5),
    "convnext_tiny": (128, 1.6),
    "unet": (64, 1.3),
}
MOST_GPU_MIB = {
    "mobilenet": 3500,
    "mobilenetv2_100": 4200,
    "mobilenetv3_large_100": 3300,
    "mobilenetv3_small_100": 1300,
    "mobilenetv4_conv_small": 1700,
    "efficientnet_b0": 4800,
    "resnet50": 5000,
    "convnext_tiny": 6500,
}
# op: (on a CPU, times faster than PyTorch; on a GPU, the same; on a GPU, at most this many times the memory floor)
OP_TARGETS = {
    **dict.fromkeys(["depthwise-3x3-112", "depthwise-3x3-112-s2", "depthwise-3x3-14"], (1.5, None, 1.6)),
    "depthwise-7x7-56": (1.5, 2, None),
    "involution-7x7-56": (8, 12, None),
    **dict.fromkeys(["ncrelu", "dgmm", "cdgmm"], (1, None, 1.15)),
    "im2col-3x3": (1, None, 1.5),
    "hadamard": (0.95, None, 1.15),  # on a CPU both sides sit at the memory limit
}


def gpu_step(model: str, precision: str) -> Row:
    batch, target = GPU_STEPS[model]
    mode = "compile" if precision == "bf16" else "graph"
    peer = f"time_step.py --device cuda --model {model} --batch {batch} --precision {precision} --mode {mode}"

    def measure(programs: Programs) -> Iterator[Figure]:
        what, step = f"{model}, batch {batch}, {precision}", our_training_step(programs, model, batch, precision)
        if mode == "graph":
            yield Figure("f32", what, *step_pair(programs, step, peer), "PyTorch as a CUDA graph", aim=1)
            return
        name = "compiled PyTorch"
        aim: float | None = target
        if recorded := programs.recorded(model, batch):
            (ours,), theirs = steps_in_turns(programs, step), [recorded]
            name += f" in another run on an {recorded['gpu']}"
            aim = aim if recorded["gpu"] in programs.machine else None  # another card's time is no yardstick
        else:
            ours, theirs = steps_in_turns(programs, step, partial(programs.peer, peer))
        yield Figure("models", what, values(ours), values(theirs), name, aim=aim)
        our_mib, their_mib = values(ours, "peak_mib"), values(theirs, "peak_mib")
        most = MOST_GPU_MIB[model] / median(their_mib) if model in MOST_GPU_MIB else 1 if model == "unet" else None
        yield Figure("memory", what, our_mib, their_mib, name, "MiB", aim=most)
        if model == "mobilenet":
            what += ": from the program's start to the first step's end"
            yield Figure("costs", what, values(ours, "first_step_s"), [3], "the limit", "s", aim=1)

    return Row(measure, (peer,) if mode == "compile" else ())


def gpu_ops(programs: Programs) -> Iterator[Figure]:
    for op, ours, theirs in ops_in_turns(programs, "bf16"):
        what, (_, faster, near_floor) = f"{op}, bf16", OP_TARGETS[op]
        yield Figure("ops", what, values(ours, "ms"), values(theirs, "ms"), "PyTorch", aim=faster)
        if near_floor:
            floor = list(map(min, values(ours, "floor"), values(theirs, "floor")))
            yield Figure("floors", what, values(ours, "ms"), floor, "memory", aim=near_floor)
    (lines,) = steps_in_turns(programs, partial(programs.ours, "bench --ops involution-7x7-56 --precision f32"))
    yield Figure("floors", f"{lines[0]['op']}, f32", values(lines, "ms"), values(lines, "floor"), "memory", aim=2.5)


def gpu_sizes(programs: Programs) -> Iterator[Figure]:
    sizes = [(256, 224), (100, 224), (256, 160), (256, 200)]
    steps = [our_step(programs, "mobilenet", n, f"--image-size {side} --precision bf16") for n, side in sizes]
    usual, *others = (
        [ms * 1e6 / (n * side**2) for ms in rounds]
        for rounds, (n, side) in zip(step_times(programs, *steps), sizes, strict=True)
    )
    for time, (n, side) in zip(others, sizes[1:], strict=True):
        what = f"mobilenet, batch {n}, {side} pixels: time a pixel"
        yield Figure("costs", what, time, usual, "batch 256, 224 pixels", "ns", aim=1 / 0.75)


def gpu_training(programs: Programs) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        options = f"--data {programs.data} --epochs 3 --augment flip-shift --precision bf16 --save {folder}/weights"
        train, bench = step_times(
            programs,
            lambda: median_epoch(128, programs.ours(f"train {options}")),
            our_step(programs, "mobilenet-small", 128, "--precision bf16"),
        )
    what = "mobilenet-small in `fusegrad train`, shuffled and augmented"
    yield Figure("costs", what, train, bench, "`fusegrad bench`", aim=1 / 0.85)


def gpu_ranks(programs: Programs) -> Iterator[Figure]:
    """What the buckets, and batch norm's sums, cost a rank before any byte leaves its GPU."""

    def times(batch: int, train: str) -> list[Rounds]:
        return step_times(
            programs,
            lambda: median_epoch(batch, programs.ours(train)),
            lambda: median_epoch(batch, programs.ours_as_ranks(1, train)),
            lambda: median_epoch(batch, programs.ours_as_ranks(1, train + " --sync-bn")),
        )

    for model, steps in ("mobilenet", 16), ("mobilenet-small", 400):
        batch = GPU_STEPS[model][0]
        with tempfile.TemporaryDirectory() as folder:
            alone, rank, synchronised = times(batch, training(folder, model, batch, steps) + " --precision bf16")
        what = f"{model}, batch {batch}, bf16, as one NCCL rank"
        yield Figure("rank", what, rank, alone, "`fusegrad train` alone")
        yield Figure("rank", f"{what} with `--sync-bn`", synchronised, alone, "`fusegrad train` alone")


GPU_ROWS = {
    **{model: gpu_step(model, "bf16") for model in GPU_STEPS},
    **{
        f"{model}:{precision}": gpu_step(model, precision)
        for precision in ("tf32", "f32")
        for model in REFERENCE_GPU_STEPS
    },
    "ops": Row(gpu_ops, tuple(f"time_ops.py --device cuda --precision bf16 --op {op}" for op in OP_TARGETS)),
    "cliffs": Row(partial(cliffs, "bf16")),
    "widths": Row(partial(odd_widths, 256, "bf16")),
    "by-hand": Row(partial(by_hand, "by-hand", "mobilenet", 256, "bf16")),
    "gate-by-hand": Row(partial(by_hand, "gate-by-hand", "efficientnet_b0", 256, "bf16")),
    "sizes": Row(gpu_sizes),
    "training": Row(gpu_training),
    "ranks": Row(gpu_ranks),
    "in-pytorch": involution_in_pytorch("cuda", 128, "bf16", "compile"),
}

# ---- On a CPU ----

CPU_STEPS = {
    "mobilenet-small": (128, 1.7),
    "mobilenet": (16, 1.25),
    "rednet26": (8, 3),
    "diracnet-16-1": (128, 1.2),
    "resnet18": (16, 1),
    "mobilenetv2_100": (16, 2.4),
    "mobilenetv3_large_100": (16, 2.2),
    "mobilenetv3_small_100": (16, 2.2),
    "mobilenetv4_conv_small": (16, 1.5),
    "efficientnet_b0": (16, 2),
    "resnet50": (16, 1.7),
    "convnext_tiny": (16, 2),
    "unet": (4, 1.5),
}
MANY_CORES = 16  # from here on an f32 step need only be as fast as PyTorch's, but for these:
MANY_CORE_STEPS = {"resnet18": 1.4}
# model: times as fast in bf16 as (PyTorch's faster type on a few cores with bf16 instructions; the same on many cores;
# our own f32 on a processor without such instructions)
BF16_STEPS = {"mobilenet": (2.3, 3, 1), "resnet18": (1.3, 1.3, 1 / 1.1), "resnet50": (1.3, None, 1 / 1.1)}
F32_SETS = "reference", "baseline", "avx2", "avx512"  # values of FG_CPU_ISA that use no bf16 instructions
AVX2 = {
    "FG_CPU_ISA": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def processor_has(*flags: str) -> bool:
    return not set(flags).isdisjoint(Path("/proc/cpuinfo").read_text().split())


def has_bf16_instructions() -> bool:
    return processor_has("avx512_bf16", "amx_bf16") and os.environ.get("FG_CPU_ISA") not in F32_SETS


def has_many_cores() -> bool:
    return len(os.sched_getaffinity(0)) >= MANY_CORES


def cpu_f32_figures(programs: Programs, model: str, batch: int, ours: Rounds, theirs: Rounds) -> Iterator[Figure]:
    what = f"{model}, batch {batch}, f32"
    aim = MANY_CORE_STEPS.get(model, 1) if has_many_cores() else CPU_STEPS[model][1]
    yield Figure("models", what, ours, theirs, "eager PyTorch in f32", aim=aim)
    peak = max(programs.limits("peak")[0]["peak_gflops"] for _ in range(3))  # a ceiling, so the highest counts
    gflop = programs.peer(f"time_cpu.py arithmetic --model {model} --batch {batch}")[0]["gflop"]
    yield Figure("floors", what, ours, [1e3 * gflop / peak], f"arithmetic at {peak:.0f} GFLOP/s")


def cpu_step(model: str, programs: Programs) -> Iterator[Figure]:
    batch = programs.batch or CPU_STEPS[model][0]
    ours, peer = our_training_step(programs, model, batch, "f32"), f"time_step.py --model {model} --batch {batch}"
    yield from cpu_f32_figures(programs, model, batch, *step_pair(programs, ours, peer))


def cpu_bf16_step(model: str, programs: Programs) -> Iterator[Figure]:
    """Both sides in both types, so it also gives all that cpu_step does."""
    batch = programs.batch or CPU_STEPS[model][0]
    peer = f"time_step.py --model {model} --batch {batch} --precision"
    types = ["f32", "bf16"] if programs.peer_bf16 else ["f32"]
    f32, bf16, *peers = steps_in_turns(
        programs,
        *(our_training_step(programs, model, batch, precision) for precision in ("f32", "bf16")),
        *(partial(programs.peer, f"{peer} {precision}") for precision in types),
    )
    theirs = dict(zip(types, map(values, peers), strict=True))
    yield from cpu_f32_figures(programs, model, batch, values(f32), theirs["f32"])

    what, (on_few, on_many, over_f32) = f"{model}, batch {batch}, bf16", BF16_STEPS[model]
    has_units = has_bf16_instructions()
    yield Figure("bf16", what, values(bf16), values(f32), "our f32", aim=None if has_units else over_f32)
    faster = min(types, key=lambda precision: median(theirs[precision]))
    for precision, rounds in theirs.items():
        counts = programs.peer_bf16 and precision == faster
        aim = (on_many if has_many_cores() else on_few) if counts and has_units else None
        yield Figure("bf16", what, values(bf16), rounds, f"PyTorch's {precision}" + ", its faster" * counts, aim=aim)
    most = 0.6 if model == "mobilenet" else None
    yield Figure("bf16-memory", what, values(bf16, "peak_mib"), values(f32, "peak_mib"), "our f32", "MiB", aim=most)


def cpu_avx2(programs: Programs) -> Iterator[Figure]:
    size = "--model mobilenet-small --batch 128"
    sides = partial(programs.ours, f"bench {size}", AVX2), partial(programs.peer, f"time_step.py {size}", AVX2)
    ours, theirs = step_times(programs, *sides)
    yield Figure("gains", "mobilenet-small, with both sides held to AVX2", ours, theirs, "eager PyTorch", aim=1.4)


def cpu_ops(programs: Programs) -> Iterator[Figure]:
    for op, ours, theirs in ops_in_turns(programs, "f32"):
        yield Figure("ops", f"{op}, f32", values(ours, "ms"), values(theirs, "ms"), "PyTorch", aim=OP_TARGETS[op][0])


def cpu_matmul(programs: Programs) -> Iterator[Figure]:
    """An older OpenBLAS does not know a newer processor, and then picks a slow kernel. So it is told."""
    kernel = "SkylakeX" if processor_has("avx512f") else "Haswell" if processor_has("avx2") else None
    for lines in in_turns(
        programs, partial(programs.limits, "matmul", {"OPENBLAS_CORETYPE": kernel} if kernel else {})
    )[0]:
        name = f"OpenBLAS's {lines[0]['openblas_kernel']} kernel"
        yield Figure("matmul", lines[0]["op"], values(lines, "ms"), values(lines, "openblas_ms"), name, aim=0.9)


def cpu_threads(programs: Programs) -> Iterator[Figure]:
    step = partial(our_step, programs, "mobilenet-small", 128)

    def beside_a_busy_process() -> list[Line]:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                os.sched_setaffinity(busy.pid, [min(os.sched_getaffinity(0))])
                return step()()
            finally:
                busy.kill()

    one, two = step_times(programs, step("--threads 1"), step("--threads 2"))
    alone, crowded = step_times(programs, step(), beside_a_busy_process)
    yield Figure("cores", "mobilenet-small on two threads", two, one, "one thread", aim=1.8)
    yield Figure("costs", "mobilenet-small beside a busy process", crowded, alone, "alone", aim=2.5)


def cpu_ranks(programs: Programs) -> Iterator[Figure]:
    """Two processes that never wait for each other, each on its half of the batch, show what the machine allows."""
    with tempfile.TemporaryDirectory() as folder:
        whole, half = (training(folder, "mobilenet-small", batch, 20) + " --threads 1" for batch in (128, 64))

        def apart() -> list[Line]:
            with ThreadPoolExecutor() as pool:
                epochs = zip(*pool.map(programs.ours, [half, half]), strict=True)
            return median_epoch(64, [min(pair, key=lambda line: line["images_per_second"]) for pair in epochs])

        one, two, ceiling = step_times(
            programs,
            lambda: median_epoch(128, programs.ours(whole)),
            lambda: median_epoch(128, programs.ours_as_ranks(2, whole)),
            apart,
        )
    what = "mobilenet-small on two ranks of one thread"
    yield Figure("cores", what, two, one, "one process of one thread", aim=1.7)
    yield Figure("cores", what, two, ceiling, "two unconnected processes, half a batch each")


def cpu_inference(programs: Programs) -> Iterator[Figure]:
    times = step_pair(programs, our_step(programs, "mobilenet", 1, "--inference"), "time_cpu.py inference")
    yield Figure("gains", "one image through mobilenet", *times, "PyTorch in inference mode", aim=1 / 0.7)


def cpu_scalars(programs: Programs) -> Iterator[Figure]:
    sides = partial(programs.ours, "bench --scalars"), partial(programs.peer, "time_cpu.py scalars")
    ours, theirs = (values(lines, "us_per_op") for lines in steps_in_turns(programs, *sides))
    yield Figure("gains", "a scalar op, recorded and differentiated", ours, theirs, "PyTorch", "µs", aim=10)


def cpu_memory(programs: Programs) -> Iterator[Figure]:
    small, large = steps_in_turns(programs, our_step(programs, "mobilenet", 16), our_step(programs, "mobilenet", 160))
    peer = programs.peer("time_step.py --model mobilenet --batch 16 --default-malloc")
    ours, theirs = values(small, "resident_mib"), values(peer, "resident_mib")
    yield Figure("memory", "mobilenet, batch 16, f32", ours, theirs, "eager PyTorch in f32", "MiB", aim=0.5)
    for what, key, unit in ("a step", "ms_per_step", "ms"), ("resident memory", "resident_mib", "MiB"):
        what = f"mobilenet, batch 160: {what}"
        yield Figure("costs", what, values(large, key), values(small, key), "batch 16", unit, aim=11)


CPU_ROWS = {
    **{model: Row(partial(cpu_step, model)) for model in CPU_STEPS},
    **{f"{model}:bf16": Row(partial(cpu_bf16_step, model)) for model in BF16_STEPS},
    "avx2": Row(cpu_avx2),
    "ops": Row(cpu_ops),
    "cliffs": Row(partial(cliffs, "f32")),
    "widths": Row(partial(odd_widths, 16, "f32")),
    "by-hand": Row(partial(by_hand, "by-hand", "mobilenet", 16, "f32")),
    "gate-by-hand": Row(partial(by_hand, "gate-by-hand", "efficientnet_b0", 16, "f32")),
    "matmul": Row(cpu_matmul),
    "threads": Row(cpu_threads),
    "ranks": Row(cpu_ranks),
    "inference": Row(cpu_inference),
    "scalars": Row(cpu_scalars),
    "memory": Row(cpu_memory),
    "in-pytorch": involution_in_pytorch("cpu", 8, "f32", "eager"),
}
ROWS = {"cpu": CPU_ROWS, "cuda": GPU_ROWS}
GROUPS = {
    "bf16": [f"{model}:bf16" for model in BF16_STEPS],
    "timm": [
        "mobilenetv2_100",
        "mobilenetv3_large_100",
        "mobilenetv3_small_100",
        "mobilenetv4_conv_small",
        "efficientnet_b0",
        "resnet50",
        "convnext_tiny",
        "widths",
        "gate-by-hand",
    ],
}
