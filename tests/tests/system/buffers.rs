//! Buffers: what arrives, and when their memory is reused and given back.

use rankwise::{Buffer, Cluster, Config, Context, ErrorKind, worker};
use rankwise_tests::drills::{Drill, until};
use rankwise_tests::probe::Act;

#[rankwise::test]
async fn buffers_arrive_unchanged_even_when_descriptors_run_out() {
    crate::drill(Drill::Buffers).await;
}

#[derive(Default)]
struct Maker {
    kept: Option<Buffer<u8>>,
}

/// The inode of the shared memory that holds `bytes`, if they are in any.
fn segment(bytes: &[u8]) -> Option<String> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    maps.lines().filter(|line| line.contains("rankwise-buffer")).find_map(|line| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        range.contains(&bytes.as_ptr().addr()).then(|| line.split(' ').nth(4).map(str::to_owned))?
    })
}

#[worker]
impl Maker {
    #[function(collect = "first")]
    fn make(byte: u8) -> (Buffer<u8>, Option<String>) {
        let buffer = Buffer::build(1 << 20, |bytes| {
            assert!(bytes.iter().all(|&old| old == 0), "an earlier buffer shows through");
            bytes.fill(byte);
        });
        (buffer.clone(), segment(&buffer))
    }

    #[function(collect = "first")]
    fn keep(
        &mut self,
        ctx: &Context,
        buffer: Buffer<u8>,
        act: Option<Act>,
    ) -> anyhow::Result<Option<String>> {
        act.map(|act| act.perform(ctx)).transpose()?;
        Ok(segment(self.kept.insert(buffer)))
    }

    #[function(collect = "first")]
    fn has_segments() -> bool {
        std::fs::read_to_string("/proc/self/maps").unwrap().contains("rankwise-buffer")
    }

    #[function(collect = "first")]
    fn forbid_large_files() {
        let limit = rustix::process::Rlimit { current: Some(4096), maximum: Some(4096) };
        rustix::process::setrlimit(rustix::process::Resource::Fsize, limit).unwrap();
    }
}

#[rankwise::test]
async fn memory_is_shared_and_reused_only_when_its_last_holder_is_gone() {
    let (first, second) =
        (Cluster::start(Config::cpu(1)).await.unwrap(), Cluster::start(Config::cpu(1)).await.unwrap());
    let (maker, holder) =
        (MakerGroup::spawn(&first).await.unwrap(), MakerGroup::spawn(&second).await.unwrap());
    let (buffer, made_in) = maker.make(1).await.unwrap();
    assert!(made_in.is_some() && segment(&buffer) == made_in);
    assert_eq!(holder.keep(buffer.slice(999..), None).await.unwrap(), made_in);
    drop(buffer);

    let (other, other_made_in) = maker.make(2).await.unwrap();
    assert_ne!(other_made_in, made_in);
    let lost = holder.keep(other.clone(), Some(Act::Kill)).await.unwrap_err();
    assert_eq!(lost.kind(), ErrorKind::WorkerLost);
    let mut made = Vec::new();
    until("the dead holder's segment is reused", async || {
        made.push(maker.make(3).await.unwrap());
        made.last().is_some_and(|(_, segment)| *segment == made_in)
    })
    .await;

    drop(made);
    first.shutdown().await.unwrap();
    assert!(other.iter().all(|&byte| byte == 2), "a buffer outlives its maker");
}

#[rankwise::test]
async fn the_pool_shrinks_and_a_shortage_falls_back_to_copying() {
    let cluster = Cluster::start(Config::cpu(1)).await.unwrap();
    let maker = MakerGroup::spawn(&cluster).await.unwrap();
    maker.make(1).await.unwrap();
    until("the idle segment is given back", async || !maker.has_segments().await.unwrap()).await;
    maker.forbid_large_files().await.unwrap();
    let (buffer, made_in) = maker.make(4).await.unwrap();
    assert!(made_in.is_none() && buffer == vec![4; 1 << 20].into());
}

#[test]
fn a_buffer_is_an_ordinary_value_elsewhere() {
    struct Liar(std::ops::Range<u16>, usize);
    impl Iterator for Liar {
        type Item = u16;
        fn next(&mut self) -> Option<u16> {
            self.0.next()
        }
        fn size_hint(&self) -> (usize, Option<usize>) {
            (self.1, Some(self.1))
        }
    }
    for hint in [0, 2, 3, 9] {
        assert_eq!(Buffer::from_iter(Liar(0..3, hint))[..], [0, 1, 2]);
    }
    let buffer = Buffer::from_slice(&[1.5_f32, 2.0, 4.0]);
    assert_eq!(serde_json::to_string(&buffer.slice(1..=1)).unwrap(), "[2.0]");
    assert_eq!(serde_json::from_str::<Buffer<f32>>("[1.5, 2, 4]").unwrap(), buffer);
    assert_eq!(Buffer::concat(&[buffer.slice(..1), buffer.slice(1..)]).as_ptr(), buffer.as_ptr());
}
