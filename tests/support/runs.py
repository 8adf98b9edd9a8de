from offline_rl._nets.tensor_files import load_tensors
from offline_rl._runs.folder import Run


def outcome(path):
    """Everything that must not depend on whether a run was interrupted."""
    files = {name: (path / name).read_bytes() for name in ("metrics.jsonl", "policies/last.safetensors")}
    tensors, _ = load_tensors(Run.open(path).checkpoints()[-1], 1)
    return files | {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def rows_in(path):
    return (path / "metrics.jsonl").read_bytes().count(b"\n") if (path / "metrics.jsonl").exists() else 0
