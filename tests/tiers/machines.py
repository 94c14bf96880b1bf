"""The emulated machines on which the fast tiers are tested, and their fabrics."""

from tests.kernel.lab import Machine

DAX = "dax:lab?device=/dev/dax0.0"
RDMA = "rdma:lab?device=rxe0"
IVSHMEM = "ivshmem:lab?device=0000:00:10.0"
IVSHMEM_BYTES = 512 << 20
CONNECT_RDMA_PORT = "ip address add 192.0.2.1/24 dev roce0; ip link set roce0 mtu 9000 up"
# Packets to the guest's own address need no link.
DISCONNECT_RDMA_PORT = "ip link set roce0 down; ip address flush dev roce0"
ADD_RDMA_DEVICE = f"""
    modprobe -a rdma_rxe dummy ib_uverbs
    ip link add roce0 type dummy
    {CONNECT_RDMA_PORT}
    rdma link add rxe0 type rxe netdev roce0
"""
# The removal stops traffic at once, but ends only when every program has closed the device.
REMOVE_RDMA_DEVICE = """
    setsid --fork ip link delete roce0
    while [ -e /sys/class/net/roce0 ]; do sleep 0.2; done
"""

# Node 0 is small, so that filling it takes little time.
NUMA_MACHINE = Machine(topology="numa", memory_mib=512)
# Registering a slab for RDMA makes all of it resident.
FABRIC_MACHINE = Machine(topology="cxl", memory_mib=2048, set_up=ADD_RDMA_DEVICE)


def ivshmem_machine(shared_file):
    memory = f"memory-backend-file,id=shared,share=on,size={IVSHMEM_BYTES},mem-path={shared_file}"
    device = "ivshmem-plain,bus=pcie.0,addr=0x10,memdev=shared"
    return Machine(devices=f"-object {memory} -device {device}")
