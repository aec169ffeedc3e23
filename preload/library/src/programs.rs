//! Starting other programs, and the end of this one.

use libc::{FILE, c_char, c_int, c_void, pid_t};
use sidewire_runtime::calls;

type Text = *const c_char;
type Texts = *const Text;
type Actions = *mut c_void;

hook! {
    fn _exit(status: c_int) -> () = ExitGroup(status);
    fn _Exit(status: c_int) -> () = ExitGroup(status);
    fn unshare(flags: c_int) -> c_int = Unshare(flags);
    fn execve(path: Text, arguments: Texts, environment: Texts) -> c_int = Execve();
    fn execveat(folder: c_int, path: Text, arguments: Texts, environment: Texts, flags: c_int) -> c_int = Execveat();
}

type Start = Option<unsafe extern "C" fn(*mut c_void) -> c_int>;

/// Where the child of a `clone` that amounts to a `fork` begins, with its copy of the parent's stack.
unsafe extern "C" fn start_child(wanted: *mut c_void) -> c_int {
    // SAFETY: `clone` passes the program's function and its argument.
    let (start, argument) = unsafe { *wanted.cast::<(Start, *mut c_void)>() };
    calls::in_child();
    // SAFETY: the program asked `clone` to call this function with this argument.
    let status = start.map_or(0, |start| unsafe { start(argument) });
    calls::before_exit();
    status
}

wrap! {
    fn clone(start: *const c_void, stack: *mut c_void, flags: c_int, argument: *mut c_void, parent: usize, tls: usize, child: usize) -> c_int = |real| {
        if start.is_null() || !calls::before_clone(flags) {
            return real!();
        }
        let mut wanted: (Start, _) = (std::mem::transmute::<*const c_void, Start>(start), argument);
        let (start, argument) = (start_child as *const c_void, (&raw mut wanted).cast());
        calls::fork_unannounced(|| next(start, stack, flags, argument, parent, tls, child), |_| false)
    };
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

after!(|_, _| calls::before_exec_by_list() => execl);
after!(|_, _| calls::before_exec_by_list() => execle);
after!(|_, _| calls::before_exec_by_list() => execlp);
