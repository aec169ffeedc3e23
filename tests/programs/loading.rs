//! Loading libibverbs, which a host with an RDMA device needs at the first accelerated socket.

use crate::scene::Scene;

crate::tests![under_the_loaders_lock];

const WITH_A_MOCK_DEVICE: &str = "mount -t tmpfs mock /sys/class
mkdir -p /sys/class/infiniband/mock0
SIDEWIRE_DRIVER=auto exec \"$@\"";

fn under_the_loaders_lock() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("client.c", include_str!("loader_lock.c"));
    scene.write("mock.sh", WITH_A_MOCK_DEVICE);
    scene.far("gcc -o client client.c").succeed();
    (scene.near("unshare --mount sh -e mock.sh ./client FAR")).succeed();
    scene.assert_accelerated(400);
}
