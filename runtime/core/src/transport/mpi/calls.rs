//! The MPI calls that allfold makes.
//!
//! Any thread may make them but for those of [`Library`], one at a time: see [`TURN`].
//!
//! The `mpi` crate's own layer panics on errors and ties buffers to scopes, so this uses its
//! bindings alone.
#![expect(unsafe_code, reason = "calls MPI")]

use std::ffi::{c_int, c_void};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use mpi::ffi;
use parking_lot::Mutex;

use crate::{Error, ErrorKind, Result};

const TAG: c_int = 0;

/// Held for every call on a communicator or a request, so `MPI_THREAD_SERIALIZED` is enough. It says
/// whether MPI can still be used.
pub(super) static TURN: Mutex<bool> = Mutex::new(true);

type OnThisThread = PhantomData<*const ()>;

fn check(name: &str, code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = (vec![0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(&text[..len as usize]);
    let message = format_args!("{name} failed: {text}");
    Err(Error::new(ErrorKind::RankLost, message))
}

/// The integer that `query` writes.
fn ask(name: &str, query: impl FnOnce(*mut c_int) -> c_int) -> Result<c_int> {
    let mut value = 0;
    check(name, query(&mut value)).map(|()| value)
}

/// Proof that MPI is initialised, and that this thread may call it.
pub(super) struct Library {
    /// Whether allfold initialised it, and so must finalise it.
    pub(super) is_ours: bool,
    thread: OnThisThread,
}

impl Library {
    /// `before_finalising` is called when anyone finalises MPI, while it can still be used.
    pub(super) fn open(may_initialise: bool, before_finalising: fn()) -> Result<Self> {
        // SAFETY: any thread may make these two calls at any time.
        let (is_initialised, is_finalised) = unsafe {
            (
                ask("MPI_Initialized", |flag| ffi::MPI_Initialized(flag))? != 0,
                ask("MPI_Finalized", |flag| ffi::MPI_Finalized(flag))? != 0,
            )
        };
        if is_finalised {
            return Err(finalised());
        }
        if !is_initialised && !may_initialise {
            return Err(Error::config(
                "a communicator was given, but MPI is not initialised",
            ));
        }
        // SAFETY: the constants are plain integers. MPI is initialised only if it was not, and any
        // thread may ask for its level.
        let (level, names, needed) = unsafe {
            let multiple = ffi::RSMPI_THREAD_MULTIPLE;
            let level = ask("MPI_Init_thread", |level| match is_initialised {
                true => ffi::MPI_Query_thread(level),
                false => ffi::MPI_Init_thread(null_mut(), null_mut(), multiple, level),
            })?;
            let names = [
                (ffi::RSMPI_THREAD_FUNNELED, "FUNNELED"),
                (ffi::RSMPI_THREAD_SERIALIZED, "SERIALIZED"),
            ];
            // The application's own calls do not wait for our turn.
            let needed = if is_initialised { multiple } else { names[1].0 };
            (level, names, needed)
        };
        if level < needed {
            let name = names
                .iter()
                .find(|it| it.0 == level)
                .map_or("SINGLE", |it| it.1);
            return Err(Error::config(format_args!(
                "MPI runs at the level MPI_THREAD_{name}, but allfold calls it from a thread of \
                 its own; pass MPI_THREAD_MULTIPLE to MPI_Init_thread"
            )));
        }
        let library = Self {
            is_ours: !is_initialised,
            thread: PhantomData,
        };
        library.hook(before_finalising).map(|()| library)
    }

    /// Finalising begins by deleting the attributes of `MPI_COMM_SELF`.
    fn hook(&self, hook: fn()) -> Result<()> {
        unsafe extern "C" fn copy(
            _: ffi::MPI_Comm,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            is_copied: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a flag to fill in.
            unsafe { is_copied.write(0) };
            ffi::MPI_SUCCESS as c_int
        }
        unsafe extern "C" fn delete(
            _: ffi::MPI_Comm,
            _: c_int,
            hook: *mut c_void,
            _: *mut c_void,
        ) -> c_int {
            // SAFETY: the attribute's only value is the function that is set below.
            unsafe { std::mem::transmute::<*mut c_void, fn()>(hook)() };
            ffi::MPI_SUCCESS as c_int
        }
        // SAFETY: MPI is initialised, and both callbacks have its signatures.
        unsafe {
            let key = ask("MPI_Comm_create_keyval", |key| {
                ffi::MPI_Comm_create_keyval(Some(copy), Some(delete), key, null_mut())
            })?;
            let code = ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, hook as *mut c_void);
            check("MPI_Comm_set_attr", code)
        }
    }

    /// The communicator with this Fortran handle, or else the whole job's.
    pub(super) fn communicator(&self, handle: Option<i32>) -> Result<Communicator> {
        // SAFETY: MPI is initialised. Open MPI gives a null pointer for a handle that it does not
        // know, and a zeroed handle is no more than that; other libraries check the integer.
        unsafe {
            let Some(handle) = handle else {
                return Ok(Communicator(ffi::RSMPI_COMM_WORLD));
            };
            let raw = ffi::RSMPI_Comm_f2c(handle);
            let test = || {
                ask("MPI_Comm_test_inter", |it| {
                    ffi::MPI_Comm_test_inter(raw, it)
                })
            };
            let is_null = raw == ffi::RSMPI_COMM_NULL || raw == std::mem::zeroed();
            let why = match (!is_null).then(|| self.returning_errors(test)) {
                Some(Ok(0)) => return Ok(Communicator(raw)),
                Some(Ok(_)) => "an intercommunicator; merge it first",
                None | Some(Err(_)) => "no communicator",
            };
            Err(Error::config(format_args!("the handle {handle} is {why}")))
        }
    }

    /// MPICH reports a bad handle to the error handler of one of these two, which by default ends the job.
    fn returning_errors<T>(&self, call: impl FnOnce() -> T) -> T {
        // SAFETY: MPI is initialised, and each handler that is got is put back and freed once.
        unsafe {
            let usual = [ffi::RSMPI_COMM_WORLD, ffi::RSMPI_COMM_SELF].map(|communicator| {
                let mut handler = ffi::RSMPI_ERRORS_RETURN;
                ffi::MPI_Comm_get_errhandler(communicator, &mut handler);
                ffi::MPI_Comm_set_errhandler(communicator, ffi::RSMPI_ERRORS_RETURN);
                (communicator, handler)
            });
            let value = call();
            for (communicator, mut handler) in usual {
                ffi::MPI_Comm_set_errhandler(communicator, handler);
                ffi::MPI_Errhandler_free(&mut handler);
            }
            value
        }
    }

    /// No communicator or request of ours may be used after this.
    pub(super) fn finalise(self) {
        // SAFETY: this is the thread that initialised MPI, and it makes no later call.
        unsafe { ffi::MPI_Finalize() };
    }

    pub(super) fn abort(&self) -> ! {
        // SAFETY: MPI is initialised.
        unsafe { ffi::MPI_Abort(ffi::RSMPI_COMM_WORLD, 1) };
        std::process::abort()
    }
}

pub(super) fn finalised() -> Error {
    Error::config("MPI has been finalised")
}

/// Has `hook` called when the process exits.
pub(super) fn at_exit(hook: extern "C" fn()) {
    // SAFETY: it takes any function. If it fails, the launcher reports a job that did not finalise.
    unsafe { libc::atexit(hook) };
}

/// Dropping it frees nothing.
pub(super) struct Communicator(ffi::MPI_Comm);

// SAFETY: a handle is good on any thread, at the level of threading that `Library::open` demands.
unsafe impl Send for Communicator {}

impl Communicator {
    /// This process's number, and how many there are.
    pub(super) fn place(&self) -> Result<(u32, u32)> {
        // SAFETY: the handle is a communicator's.
        unsafe {
            let here = ask("MPI_Comm_rank", |here| ffi::MPI_Comm_rank(self.0, here))?;
            let size = ask("MPI_Comm_size", |size| ffi::MPI_Comm_size(self.0, size))?;
            Ok((here as u32, size as u32))
        }
    }

    /// Starts to make a copy, whose messages can't meet the application's.
    pub(super) fn duplicate(&self) -> Result<Request<Vec<Self>>> {
        // SAFETY: the request keeps the place of the new handle, on the heap, for as long as MPI
        // may write it.
        unsafe {
            let mut copy = vec![Self(ffi::RSMPI_COMM_NULL)];
            let place = &raw mut (*copy.as_mut_ptr()).0;
            let start = |request| ffi::MPI_Comm_idup(self.0, place, request);
            Request::start("MPI_Comm_idup", copy, start)
        }
    }

    /// Makes errors return to the caller, where by default they end the job.
    pub(super) fn return_errors(&self) -> Result<()> {
        // SAFETY: both are valid handles.
        let code = unsafe { ffi::MPI_Comm_set_errhandler(self.0, ffi::RSMPI_ERRORS_RETURN) };
        check("MPI_Comm_set_errhandler", code)
    }

    /// No message may be on its way, since a later communicator could receive it.
    pub(super) fn free(&mut self) {
        // SAFETY: only duplicates are freed, and this is the only handle, which becomes null.
        unsafe { ffi::MPI_Comm_free(&mut self.0) };
    }

    pub(super) fn send(&self, to: usize, bytes: Vec<u8>) -> Result<Request<Vec<u8>>> {
        let (data, len) = (bytes.as_ptr().cast(), bytes.len());
        let len = c_int::try_from(len)
            .map_err(|_| Error::invalid(format_args!("{len} bytes are too long a message")))?;
        // SAFETY: the request keeps the buffer, whose bytes do not move with it.
        Request::start("MPI_Isend", bytes, |request| unsafe {
            ffi::MPI_Isend(
                data,
                len,
                ffi::RSMPI_UINT8_T,
                to as c_int,
                TAG,
                self.0,
                request,
            )
        })
    }

    /// Starts to receive the next message, if one has come, and says from whom.
    pub(super) fn receive(&self) -> Result<Option<(usize, Request<Vec<u8>>)>> {
        let mut status = MaybeUninit::<ffi::MPI_Status>::zeroed();
        // SAFETY: the status is plain integers, which a successful probe has filled in. Nothing else
        // receives on this communicator meanwhile, so the message is the one that was probed. The
        // request keeps the buffer, whose bytes do not move with it.
        unsafe {
            let (anyone, status) = (ffi::RSMPI_ANY_SOURCE, status.as_mut_ptr());
            let probe = |found| ffi::MPI_Iprobe(anyone, TAG, self.0, found, status);
            if ask("MPI_Iprobe", probe)? == 0 {
                return Ok(None);
            }
            let len = ask("MPI_Get_count", |len| {
                ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, len)
            })?;
            let mut bytes = vec![0u8; len as usize];
            let (from, data) = ((*status).MPI_SOURCE, bytes.as_mut_ptr().cast());
            let start =
                |request| ffi::MPI_Irecv(data, len, ffi::RSMPI_UINT8_T, from, TAG, self.0, request);
            Ok(Some((
                from as usize,
                Request::start("MPI_Irecv", bytes, start)?,
            )))
        }
    }
}

/// An operation in flight, with the memory that it uses. If it is dropped before it is complete,
/// the memory leaks, since MPI may yet touch it.
pub(super) struct Request<T> {
    name: &'static str,
    handle: ffi::MPI_Request,
    memory: Option<T>,
}

// SAFETY: as for a communicator.
unsafe impl<T: Send> Send for Request<T> {}

impl<T> Request<T> {
    fn start(
        name: &'static str,
        memory: T,
        start: impl FnOnce(*mut ffi::MPI_Request) -> c_int,
    ) -> Result<Self> {
        // SAFETY: it is a constant.
        let mut handle = unsafe { ffi::RSMPI_REQUEST_NULL };
        check(name, start(&mut handle))?;
        Ok(Self {
            name,
            handle,
            memory: Some(memory),
        })
    }

    /// Lets MPI make progress, and gives the memory back once the operation is complete.
    pub(super) fn test(&mut self) -> Result<Option<T>> {
        // SAFETY: the handle is this request's, or null once it is complete.
        let test =
            |done| unsafe { ffi::MPI_Test(&mut self.handle, done, ffi::RSMPI_STATUS_IGNORE) };
        let is_complete = ask(self.name, test)? != 0;
        Ok(self.memory.take_if(|_| is_complete))
    }
}

impl<T> Drop for Request<T> {
    fn drop(&mut self) {
        std::mem::forget(self.memory.take());
    }
}
