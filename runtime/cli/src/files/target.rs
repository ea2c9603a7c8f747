//! The file that a result's name leads to, and the settings that the result takes over from it.

use std::fs::{self, File};
use std::io;
use std::path::{Component, Path, PathBuf};

use super::error::Cause;

/// Linux follows no more.
const MAX_LINKS: usize = 40;

/// Where writing to `path` would end up, whether or not there is a file yet.
pub(crate) fn resolve(path: &Path) -> PathBuf {
    let mut path = locate(path);
    for _ in 0..MAX_LINKS {
        let Ok(link) = fs::read_link(&path) else {
            break;
        };
        path = locate(&path.with_file_name(link));
    }
    path
}

/// The one spelling of `path`. If it is a link, that is the link's own place.
pub(crate) fn locate(path: &Path) -> PathBuf {
    let mut located = Path::new(".").canonicalize().unwrap_or_default();
    for part in path.components().filter(|&part| part != Component::CurDir) {
        located = located.canonicalize().unwrap_or(located);
        if part == Component::ParentDir {
            located.pop();
        } else {
            located.push(part);
        }
    }
    located
}

/// The file that a result named `path` becomes, unless what is there now is not ours to replace.
pub(super) fn find(path: &Path) -> Result<PathBuf, Cause> {
    let target = resolve(path);
    let found = match fs::metadata(&target) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(target),
        found => found.map_err(Cause::Protected)?,
    };
    if found.is_dir() {
        return Err(Cause::Directory);
    }
    if !found.is_file() {
        return Err(Cause::Protected(io::Error::other(
            "it is a pipe or a device",
        )));
    }
    // A hub's cache names each file by the hash of its content, and shares it between snapshots.
    let is_blob = (target.ancestors().skip(1).take(2)).any(|folder| folder.ends_with("blobs"));
    if path.is_symlink() && is_blob && target.extension().is_none() {
        let why = "it is a link into a download cache; choose another --out";
        return Err(Cause::Protected(io::Error::other(why)));
    }
    // A rename asks only the folder, and would replace a write-protected file.
    (File::options().write(true).open(&target)).map_err(Cause::Protected)?;
    Ok(target)
}

/// Gives `new` the owner, the permissions and the extended attributes of `old`, if that exists.
pub(super) fn inherit(new: &File, old: &Path) -> io::Result<()> {
    let Ok(settings) = fs::metadata(old) else {
        return Ok(());
    };
    let permissions = inherit_owner(new, old, &settings);
    #[cfg(target_os = "linux")]
    inherit_attributes(new, old);
    // File systems without permissions refuse even to set those that a file has.
    if new.metadata()?.permissions() == permissions {
        return Ok(());
    }
    new.set_permissions(permissions)
}

/// Returns the permissions that suit the group that `new` then has.
#[cfg(unix)]
fn inherit_owner(new: &File, old: &Path, settings: &fs::Metadata) -> fs::Permissions {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
    // Anyone may choose among their own groups, but only root may give a file away.
    let group = fchown(new, None, Some(settings.gid()));
    let mode = match group {
        Ok(()) => settings.mode(),
        // Another group gets no more than everyone has.
        Err(_) => settings.mode() & (!0o070 | settings.mode() << 3),
    };
    if let Err(error) = fchown(new, Some(settings.uid()), None).and(group) {
        log::warn!("{} can't keep its owner and group: {error}", old.display());
    }
    PermissionsExt::from_mode(mode)
}

#[cfg(not(unix))]
fn inherit_owner(_: &File, _: &Path, settings: &fs::Metadata) -> fs::Permissions {
    settings.permissions()
}

/// Access control lists are among them. Those that only the system may set are its own business.
#[cfg(target_os = "linux")]
fn inherit_attributes(new: &File, old: &Path) {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr, listxattr};
    /// The kernel's limit, both for the list and for a value.
    const MAX_BYTES: usize = 64 << 10;

    // The folder's default list may admit users whom the old file did not.
    let _ = fremovexattr(new, "system.posix_acl_access");
    let (mut names, mut value) = (vec![0_u8; MAX_BYTES], vec![0_u8; MAX_BYTES]);
    let len = listxattr(old, &mut names[..]).unwrap_or(0);
    for name in names[..len].split(|&byte| byte == 0) {
        if let Ok(len) = getxattr(old, name, &mut value[..]) {
            let _ = fsetxattr(new, name, &value[..len], XattrFlags::empty());
        }
    }
}
