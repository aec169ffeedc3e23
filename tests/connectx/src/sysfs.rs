//! The device's files, in a folder that its host sees as `/sys/class`.

use std::fs::{self, Permissions};
use std::io;
use std::net::Ipv6Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::mount::{mount_bind, mount_bind_recursive};
use sidewire_lab::Interface;
use tempfile::TempDir;

use crate::model::Model;
use crate::protocol::{CONTEXTS, MAJOR, MINOR};

pub const DEVICE_NAME: &str = "mlx5_0";
const LOWER_INTERFACE: &str = "vf0";

pub(crate) struct Sysfs {
    folder: TempDir,
    model: Model,
}

impl Sysfs {
    pub(crate) fn new(model: Model, interface: &Interface) -> io::Result<Self> {
        // The doorbells are pages of these files, and must not be written back to a disk.
        let folder = tempfile::tempdir_in("/dev/shm")?;
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
        let sysfs = Self { folder, model };
        fs::create_dir(sysfs.path("net"))?;
        fs::create_dir(sysfs.contexts())?;
        fs::set_permissions(sysfs.contexts(), Permissions::from_mode(0o777))?;
        let [vendor, part] = model.chip.identity();
        for (path, text) in [
            ("abi_version", "6"),
            ("uverbs0/ibdev", DEVICE_NAME),
            ("uverbs0/dev", &format!("{MAJOR}:{MINOR}")),
            ("uverbs0/abi_version", "1"),
        ] {
            sysfs.write(&format!("infiniband_verbs/{path}"), text)?;
        }
        let modalias = format!("pci:v{vendor:08X}d{part:08X}sv000015B3sd00000007bc02sc00i00");
        sysfs.describe("node_type", "1: CA")?;
        sysfs.describe("device/modalias", &modalias)?;
        let driver = format!("../../../bus/pci/drivers/{}", model.chip.kernel_module());
        symlink(driver, sysfs.device().join("device/driver"))?;
        sysfs.describe("ports/1/gid_attrs/types/0", "IB/RoCE v1")?;
        sysfs.count_overruns(0)?;
        sysfs.name_interface(&interface.name, interface.index, interface.mac)?;
        Ok(sysfs)
    }

    pub(crate) fn contexts(&self) -> PathBuf {
        self.path(CONTEXTS.trim_start_matches("/sys/class/"))
    }

    pub(crate) fn name_interface(&self, name: &str, index: u32, mac: [u8; 6]) -> io::Result<()> {
        let mut owner = name;
        if self.model.is_below_the_interface {
            let address = mac.map(|byte| format!("{byte:02x}")).join(":");
            owner = LOWER_INTERFACE;
            self.write(&format!("net/{name}/address"), &address)?;
            self.write(&format!("net/{name}/lower_{owner}/address"), &address)?;
        }
        let [a, b, c, d, e, f] = mac;
        let host = u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f]);
        let gid = Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(host)).segments();
        self.describe(
            "ports/1/gids/0",
            &gid.map(|it| format!("{it:04x}")).join(":"),
        )?;
        self.describe("ports/1/gid_attrs/ndevs/0", owner)?;
        self.describe(&format!("device/net/{owner}/ifindex"), &index.to_string())
    }

    pub(crate) fn count_overruns(&self, count: u64) -> io::Result<()> {
        self.describe("ports/1/hw_counters/out_of_buffer", &count.to_string())
    }

    pub(crate) fn show_node(&self, is_shown: bool) -> io::Result<()> {
        let places = [self.path("infiniband_verbs/uverbs0"), self.path(".uverbs0")];
        fs::rename(
            &places[usize::from(is_shown)],
            &places[usize::from(!is_shown)],
        )
    }

    pub(crate) fn remove_device(&self) -> io::Result<()> {
        fs::remove_dir_all(self.path("infiniband_verbs/uverbs0"))?;
        fs::remove_dir_all(self.device())
    }

    /// In the calling thread's own mount namespace.
    pub(crate) fn mount(&self) -> io::Result<()> {
        if !self.model.is_below_the_interface {
            mount_bind("/sys/class/net", self.path("net"))?;
        }
        Ok(mount_bind_recursive(self.folder.path(), "/sys/class")?)
    }

    fn device(&self) -> PathBuf {
        self.path("infiniband").join(DEVICE_NAME)
    }

    fn describe(&self, path: &str, text: &str) -> io::Result<()> {
        self.write(&format!("infiniband/{DEVICE_NAME}/{path}"), text)
    }

    /// A reader sees the old text or the new.
    fn write(&self, path: &str, text: &str) -> io::Result<()> {
        let (draft, path) = (self.path(".draft"), self.path(path));
        fs::create_dir_all(path.parent().unwrap_or(Path::new("/")))?;
        fs::write(&draft, format!("{text}\n"))?;
        fs::rename(draft, path)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
