"""What the tests need of a real GPU."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch


class RealGpu:
    is_real = True

    def __init__(self):
        # The last, so that a call on the default device shows where there are several.
        self.device = self.home = torch.device("cuda", torch.cuda.device_count() - 1)
        torch.cuda.set_device(self.device)

    def late_copy(self, target, source):
        torch.cuda._sleep(200_000_000)
        target.copy_(source)

    def read(self, tensor):
        return tensor.cpu()

    def copies_kept_running(self, if_pinned=True):
        return nullcontext()

    def layers_with_gaps(self, count, size, pitch):
        """Tensors of bytes in one range of addresses, of which only they are mapped. They are never freed."""
        from cuda.bindings import driver

        def ok(result):
            assert not result[0], result
            return result[-1]

        kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        kind.location.type, kind.location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self.device.index
        access.location, access.flags = kind.location, driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        torch.zeros(1, device=self.device)
        base, layers = int(ok(driver.cuMemAddressReserve(count * pitch, 0, 0, 0))), []
        for address in range(base, base + count * pitch, pitch):
            ok(driver.cuMemMap(address, size, 0, ok(driver.cuMemCreate(size, kind, 0)), 0))
            ok(driver.cuMemSetAccess(address, size, [access], 1))
            described = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
            layers.append(torch.as_tensor(SimpleNamespace(__cuda_array_interface__=described), device=self.device))
        return layers

    @contextmanager
    def capturing(self):
        graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device=self.device)
        with torch.cuda.graph(graph):
            counter += 1
            yield
        graph.replay()
        assert counter.item() == 1
