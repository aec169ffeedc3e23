//! Starting other programs, and the end of this one.

use libc::{FILE, c_char, c_int, c_void, pid_t};
use sidewire_runtime::calls;

type Text = *const c_char;
type Texts = *const Text;
type Actions = *mut c_void;

hook! {
    fn _exit(status: c_int) -> () = ExitGroup(status);
    fn _Exit(status: c_int) -> () = ExitGroup(status);
    fn execve(path: Text, arguments: Texts, environment: Texts) -> c_int = Execve();
    fn execveat(folder: c_int, path: Text, arguments: Texts, environment: Texts, flags: c_int) -> c_int = Execveat();
}

wrap! {
    fn _Fork() -> pid_t = |real| calls::fork_unannounced(|| real!(), |&pid| pid == 0);
    fn daemon(keep_folder: c_int, keep_streams: c_int) -> c_int = |real| calls::exec(|| real!());

    fn quick_exit(status: c_int) -> () = |real| calls::exec(|| real!());

    fn execv(path: Text, arguments: Texts) -> c_int = |real| calls::exec(|| real!());
    fn execvp(file: Text, arguments: Texts) -> c_int = |real| calls::exec(|| real!());
    fn execvpe(file: Text, arguments: Texts, environment: Texts) -> c_int = |real| calls::exec(|| real!());
    fn fexecve(fd: c_int, arguments: Texts, environment: Texts) -> c_int = |real| calls::exec(|| real!());

    fn system(command: Text) -> c_int = |real| calls::spawn(|| real!());
    fn popen(command: Text, mode: Text) -> *mut FILE = |real| calls::spawn(|| real!());
    fn posix_spawn(pid: *mut pid_t, path: Text, actions: Actions, attributes: *const c_void, arguments: Texts, environment: Texts) -> c_int =
        |real| calls::spawn(|| real!());
    fn posix_spawnp(pid: *mut pid_t, file: Text, actions: Actions, attributes: *const c_void, arguments: Texts, environment: Texts) -> c_int =
        |real| calls::spawn(|| real!());
    fn posix_spawn_file_actions_adddup2(actions: Actions, old: c_int, new: c_int) -> c_int =
        |real| (calls::offer_to_spawn(actions.addr(), old), real!()).1;
    fn posix_spawn_file_actions_destroy(actions: Actions) -> c_int =
        |real| (calls::withdraw_from_spawn(actions.addr()), real!()).1;
}

after!(calls::before_exec_by_list() => execl);
after!(calls::before_exec_by_list() => execle);
after!(calls::before_exec_by_list() => execlp);
