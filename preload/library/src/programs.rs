//! Starting other programs, and the end of this one.

use libc::{FILE, c_char, c_int, c_uint, c_void, pid_t};
use sidewire_runtime::calls::{self, Program};

use crate::hook::Next;

type Text = *const c_char;
type Texts = *const Text;
type Actions = *mut c_void;

unsafe extern "C" {
    static environ: Texts;
}

hook! {
    fn _exit(status: c_int) -> () = ExitGroup(status);
    fn _Exit(status: c_int) -> () = ExitGroup(status);
    fn unshare(flags: c_int) -> c_int = Unshare(flags);
    fn execve(path: Text, arguments: Texts, environment: Texts) -> c_int = Execve(path, arguments, environment);
    fn execv(path: Text, arguments: Texts) -> c_int = Execve(path, arguments, environ);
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
    fn daemon(keep_folder: c_int, keep_streams: c_int) -> c_int = |real| calls::exec(Program::UNKNOWN, || real!());

    fn quick_exit(status: c_int) -> () = |real| calls::exec(Program::UNKNOWN, || real!());

    fn execvp(file: Text, arguments: Texts) -> c_int = |real| calls::exec(Program::named(file), || real!());
    fn execvpe(file: Text, arguments: Texts, environment: Texts) -> c_int =
        |real| calls::exec(Program::named(file).with(environment), || real!());
    fn fexecve(fd: c_int, arguments: Texts, environment: Texts) -> c_int = |real| calls::exec(Program::UNKNOWN, || real!());

    fn system(command: Text) -> c_int = |real| calls::spawn(Program::SHELL, 0, || real!());
    fn popen(command: Text, mode: Text) -> *mut FILE = |real| calls::spawn(Program::SHELL, 0, || real!());
    fn posix_spawn(pid: *mut pid_t, path: Text, actions: Actions, attributes: *const c_void, arguments: Texts, environment: Texts) -> c_int =
        |real| calls::spawn(Program::at(path).with(environment), actions.addr(), || real!());
    fn posix_spawnp(pid: *mut pid_t, file: Text, actions: Actions, attributes: *const c_void, arguments: Texts, environment: Texts) -> c_int =
        |real| calls::spawn(Program::named(file).with(environment), actions.addr(), || real!());
    fn posix_spawn_file_actions_adddup2(actions: Actions, old: c_int, new: c_int) -> c_int = |real| {
        calls::offer_to_spawn(actions.addr(), old);
        (calls::close_in_spawn(actions.addr(), Some(new)), real!()).1
    };
    fn posix_spawn_file_actions_addopen(actions: Actions, fd: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int =
        |real| (calls::close_in_spawn(actions.addr(), Some(fd)), real!()).1;
    fn posix_spawn_file_actions_addclose(actions: Actions, fd: c_int) -> c_int =
        |real| (calls::close_in_spawn(actions.addr(), Some(fd)), real!()).1;
    fn posix_spawn_file_actions_addclosefrom_np(actions: Actions, first: c_int) -> c_int =
        |real| (calls::close_in_spawn(actions.addr(), None), real!()).1;
    fn posix_spawn_file_actions_destroy(actions: Actions) -> c_int =
        |real| (calls::withdraw_from_spawn(actions.addr()), real!()).1;
}

with_array!(execl => execl_with);
with_array!(execlp => execlp_with);
with_array!(execle => execle_with);

// As in the C library, none of these comes to an `execve` or `execvp` that the program defines.

unsafe extern "C" fn execl_with(path: Text, arguments: Texts) -> c_int {
    next_symbol!(execve);
    // SAFETY: these are the program's path, arguments and environment.
    unsafe { exec_through(&NEXT, Program::at(path), (path, arguments, environ)) }
}

unsafe extern "C" fn execlp_with(file: Text, arguments: Texts) -> c_int {
    next_symbol!(execvpe);
    // SAFETY: these are the program's file, arguments and environment.
    unsafe { exec_through(&NEXT, Program::named(file), (file, arguments, environ)) }
}

unsafe extern "C" fn execle_with(path: Text, arguments: Texts) -> c_int {
    next_symbol!(execve);
    // SAFETY: the arguments end in a null pointer, which the environment follows.
    unsafe {
        let count = (0..)
            .take_while(|&it| !(*arguments.add(it)).is_null())
            .count();
        let environment = (*arguments.add(count + 1)).cast();
        exec_through(&NEXT, Program::at(path), (path, arguments, environment))
    }
}

/// # Safety
/// `next` takes these three words, as `execve` does.
unsafe fn exec_through(next: &Next, program: Program, words: (Text, Texts, Texts)) -> c_int {
    type Function = unsafe extern "C" fn(Text, Texts, Texts) -> c_int;
    // SAFETY: the C library has both of the functions that are asked for.
    unsafe {
        let real = std::mem::transmute::<*mut c_void, Function>(next.get_or_find());
        calls::exec(program.with(words.2), || real(words.0, words.1, words.2))
    }
}
