//! Queues. Each is a thread that takes its batches in order, and knows nothing of the others.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use ash::vk::{self, Handle};
use parking_lot::Mutex;

use crate::abi::{array, find, hooks, status};
use crate::device::Device;
use crate::execute::Executor;
use crate::record::Command;
use crate::sync::wait;
use crate::timeline::{Point, Timeline};

const IDLING: &str = "one thread uses a queue while another is in vkDeviceWaitIdle";

/// Its address is its handle.
#[repr(C)]
pub(crate) struct Queue {
    /// The loader writes here.
    dispatch_key: AtomicUsize,
    family: u32,
    index: u32,
    sender: Mutex<Option<mpsc::Sender<Batch>>>,
    submitted: AtomicU64,
    finished: Arc<Timeline>,
}

#[derive(Default)]
pub(crate) struct Batch {
    waits: Vec<Point>,
    commands: Vec<Arc<Vec<Command>>>,
    signals: Vec<Point>,
}

impl Queue {
    pub(crate) fn new(
        dispatch_key: usize,
        family: u32,
        index: u32,
    ) -> (Self, mpsc::Receiver<Batch>) {
        let (sender, inbox) = mpsc::channel();
        let queue = Self {
            dispatch_key: dispatch_key.into(),
            sender: Mutex::new(Some(sender)),
            submitted: AtomicU64::new(0),
            finished: Arc::default(),
            family,
            index,
        };
        (queue, inbox)
    }

    pub(crate) fn start(
        device: Arc<Device>,
        index: usize,
        inbox: mpsc::Receiver<Batch>,
    ) -> JoinHandle<()> {
        // A panic that ended only this thread would look like a hang.
        extern "C" fn serve(device: &Device, index: usize, inbox: &mpsc::Receiver<Batch>) {
            let _lost = device.queues[index].serve(device, inbox);
        }
        let thread = std::thread::Builder::new().name("rig queue".to_owned());
        thread
            .spawn(move || serve(&device, index, &inbox))
            .expect("a thread for a queue")
    }

    pub(crate) fn close(&self) {
        *self.sender.lock() = None;
    }

    fn serve(&self, device: &Device, inbox: &mpsc::Receiver<Batch>) -> Result<(), vk::Result> {
        let mut executor = Executor::new(device, self.family);
        for (number, batch) in (1..).zip(inbox) {
            wait(device, &batch.waits, true, u64::MAX).result()?;
            std::thread::sleep(self.delay(device, number));
            let commands = batch.commands.iter().flat_map(|commands| commands.iter());
            if trips_watchdog(device, commands.clone()) {
                device.card.lose();
            }
            device
                .card
                .run(|| executor.run(commands, !batch.signals.is_empty()))?;
            drop(batch.commands);
            batch.signals.iter().for_each(Point::signal);
            Point(self.finished.clone(), number).signal();
        }
        Ok(())
    }

    /// Depends only on the seed, the card, the queue and the batch's number. Half are zero, so
    /// that a queue also overtakes the others.
    fn delay(&self, device: &Device, batch: u64) -> Duration {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        let settings = *device.card.settings.lock();
        let key = (
            settings.seed,
            device.card.index,
            self.family,
            self.index,
            batch,
        );
        let random = BuildHasherDefault::<DefaultHasher>::new().hash_one(key);
        Duration::from_micros((random & 1) * ((random >> 1) % (settings.delay_us + 1)))
    }

    fn idle(&self) -> Point {
        Point(
            self.finished.clone(),
            self.submitted.load(Ordering::Relaxed),
        )
    }

    unsafe fn of<'a>(handle: vk::Queue) -> &'a Self {
        &*(handle.as_raw() as *const Self)
    }
}

/// The watchdog measures work, since the time that it takes here says nothing.
fn trips_watchdog<'a>(device: &Device, commands: impl Iterator<Item = &'a Command>) -> bool {
    let (settings, mut workgroups, mut bytes) = (*device.card.settings.lock(), 0, 0);
    for command in commands {
        match command {
            Command::Copy { to, .. } | Command::Fill(to, _) => bytes += to.bytes(),
            Command::Dispatch(it) => {
                workgroups += it.workgroups.map(u64::from).iter().product::<u64>()
            }
            Command::Barrier(_) | Command::Query(_) => {}
        }
    }
    (settings.watchdog_workgroups).is_some_and(|most| workgroups > most)
        || (settings.watchdog_mb).is_some_and(|most| bytes > most << 20)
}

hooks! {
    PFN_vkGetDeviceQueue => get_queue,
    PFN_vkGetDeviceQueue2 => get_queue2,
    PFN_vkQueueSubmit => submit,
    PFN_vkQueueSubmit2 => submit2,
    PFN_vkQueueWaitIdle => queue_wait_idle,
    PFN_vkDeviceWaitIdle => device_wait_idle,
}

unsafe extern "system" fn get_queue(
    device: vk::Device,
    family: u32,
    index: u32,
    out: *mut vk::Queue,
) {
    let device = Device::of(device);
    // Whoever opens a device loads its functions, and then asks for its first queue. The loader's
    // own race is too narrow to meet by chance, so this is checked only where calls dwell.
    if family == 0 && device.card.settings.lock().dwell_us > 0 && device.machine.closing.count() > 0
    {
        device.report("a device is being opened while another is destroyed");
    }
    let queue = device
        .queues
        .iter()
        .find(|queue| (queue.family, queue.index) == (family, index));
    *out = vk::Queue::from_raw(queue.map_or(0, |queue| std::ptr::from_ref(queue) as u64));
}

unsafe extern "system" fn get_queue2(
    device: vk::Device,
    info: *const vk::DeviceQueueInfo2<'_>,
    out: *mut vk::Queue,
) {
    get_queue(device, (*info).queue_family_index, (*info).queue_index, out);
}

impl Batch {
    fn new(
        device: &Device,
        waits: impl Iterator<Item = (vk::Semaphore, u64)>,
        commands: impl Iterator<Item = vk::CommandBuffer>,
        signals: impl Iterator<Item = (vk::Semaphore, u64)>,
    ) -> Self {
        let point = |signals| {
            move |(semaphore, value)| Point::submitted(device.timeline(semaphore), value, signals)
        };
        let waits = waits.inspect(|&(semaphore, _)| device.count_wait(semaphore));
        Self {
            waits: waits.map(point(false)).collect(),
            commands: commands
                .map(|handle| device.objects.lock().recordings[&handle].commands.clone())
                .collect(),
            signals: signals.map(point(true)).collect(),
        }
    }
}

unsafe fn send(
    device: &Device,
    queue: vk::Queue,
    mut batches: Vec<Batch>,
    fence: vk::Fence,
) -> vk::Result {
    if !fence.is_null() {
        let mut last = batches.pop().unwrap_or_default();
        last.signals.push(Point(device.timeline(fence), 1));
        batches.push(last);
    }
    let (queue, _submitting) = (Queue::of(queue), device.submitting.enter());
    if device.card.profile.serial_submits && device.submitting.count() > 1 {
        device.report("two threads submit to the device at once");
    }
    if device.idling.count() > 0 {
        device.report(IDLING);
    }
    device.card.dwell();
    device.card.make_resident();
    status(|| {
        device.alive()?;
        for batch in batches {
            queue.submitted.fetch_add(1, Ordering::Relaxed);
            let sent = queue
                .sender
                .lock()
                .as_ref()
                .and_then(|sender| sender.send(batch).ok());
            sent.ok_or(vk::Result::ERROR_DEVICE_LOST)?;
        }
        Ok(())
    })
}

unsafe extern "system" fn submit(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::SubmitInfo<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let device = Device::of(queue);
    // With only binary semaphores there need be no values.
    let pair = |semaphores: &'static [vk::Semaphore], values: &'static [u64]| {
        let values = values.iter().copied().chain(std::iter::repeat(0));
        semaphores.iter().copied().zip(values)
    };
    let batch = |info: &vk::SubmitInfo<'_>| {
        let values = find::<vk::TimelineSemaphoreSubmitInfo<'_>>(info.p_next)
            .copied()
            .unwrap_or_default();
        let waits = pair(
            array(info.p_wait_semaphores, info.wait_semaphore_count),
            array(
                values.p_wait_semaphore_values,
                values.wait_semaphore_value_count,
            ),
        );
        let signals = pair(
            array(info.p_signal_semaphores, info.signal_semaphore_count),
            array(
                values.p_signal_semaphore_values,
                values.signal_semaphore_value_count,
            ),
        );
        let commands = array(info.p_command_buffers, info.command_buffer_count);
        Batch::new(&device, waits, commands.iter().copied(), signals)
    };
    send(
        &device,
        queue,
        array(infos, count).iter().map(batch).collect(),
        fence,
    )
}

unsafe extern "system" fn submit2(
    queue: vk::Queue,
    count: u32,
    infos: *const vk::SubmitInfo2<'_>,
    fence: vk::Fence,
) -> vk::Result {
    let device = Device::of(queue);
    let pair = |info: &vk::SemaphoreSubmitInfo<'_>| (info.semaphore, info.value);
    let batch = |info: &vk::SubmitInfo2<'_>| {
        let waits = array(info.p_wait_semaphore_infos, info.wait_semaphore_info_count);
        let signals = array(
            info.p_signal_semaphore_infos,
            info.signal_semaphore_info_count,
        );
        let commands = array(info.p_command_buffer_infos, info.command_buffer_info_count);
        let commands = commands.iter().map(|info| info.command_buffer);
        Batch::new(
            &device,
            waits.iter().map(pair),
            commands,
            signals.iter().map(pair),
        )
    };
    send(
        &device,
        queue,
        array(infos, count).iter().map(batch).collect(),
        fence,
    )
}

unsafe extern "system" fn queue_wait_idle(queue: vk::Queue) -> vk::Result {
    let device = Device::of(queue);
    if device.idling.count() > 0 {
        device.report(IDLING);
    }
    wait(&device, &[Queue::of(queue).idle()], true, u64::MAX)
}

unsafe extern "system" fn device_wait_idle(device: vk::Device) -> vk::Result {
    let device = Device::of(device);
    let _idling = device.idling.enter();
    if device.submitting.count() > 0 {
        device.report(IDLING);
    }
    device.card.dwell();
    let points: Vec<_> = device.queues.iter().map(Queue::idle).collect();
    wait(&device, &points, true, u64::MAX)
}
