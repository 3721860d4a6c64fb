"""The flags that spread a command's rows over several devices."""

from dataclasses import dataclass
from typing import Annotated

from typer import Option

from qplug.errors import UsageError


@dataclass(frozen=True)
class DeviceFlags:
    devices: Annotated[
        str | None, Option(metavar="LIST", help="Run rows side by side: cuda:0,cuda:1, say, or all.")
    ] = None
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run rows on the workers of this Dask scheduler.")
    ] = None

    def choose(self, device: str | None, each_device: bool = False) -> "DeviceChoice":
        """`device` is the value of `--device`. Raises `UsageError` for flags that do not go together."""
        if self.devices is not None and (self.cluster is not None or device is not None):
            other = "--device" if self.cluster is None else "--cluster"
            raise UsageError(f"give either --devices or {other}")
        if each_device and self.devices is None and self.cluster is None:
            raise UsageError("--each-device goes with --devices or --cluster")
        if self.cluster is not None:
            # Given no address, Dask would start a cluster of its own.
            if not self.cluster.strip():
                raise UsageError("--cluster takes a scheduler's address, such as tcp://10.0.0.5:8786")
            if device is not None and device.lower() not in ("cpu", "cuda"):
                raise UsageError("with --cluster, --device chooses workers by what they offer: cpu or cuda")
            return DeviceChoice(cluster=self.cluster, offered=device and device.lower(), each=each_device)
        if self.devices is None:
            return DeviceChoice()
        names = tuple(name.strip().lower() for name in self.devices.split(","))
        if not all(names) or len(set(names)) < len(names) or ("all" in names and len(names) > 1):
            raise UsageError(
                f"--devices takes all, or different devices joined by commas, not {self.devices!r}"
            )
        return DeviceChoice(names, each=each_device)


@dataclass(frozen=True)
class DeviceChoice:
    """By default, one pool whose jobs name their device. `offered` narrows a cluster to cpu or to cuda.

    led_from_here: whether a pool of this machine comes before a cluster's.
    """

    devices: tuple[str, ...] = ()
    cluster: str | None = None
    offered: str | None = None
    each: bool = False
    led_from_here: bool = False


@dataclass(frozen=True)
class HelperFlags(DeviceFlags):
    devices: Annotated[
        str | None, Option(metavar="LIST", help="Round experts side by side: cuda:0,cuda:1, say, or all.")
    ] = None
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="Round experts on the workers of this Dask scheduler too.")
    ] = None


@dataclass(frozen=True)
class RowDeviceFlags(DeviceFlags):
    each_device: Annotated[
        bool, Option("--each-device", help="Run every variant on each kind of device among those.")
    ] = False
