//! Calls through handles, from either language to the other.

use futures::TryStreamExt;
use rankwise::{Buffer, Stream, worker};
use rankwise_tests::assert_says;
use rankwise_tests::puppet::Program;

use super::start;
use super::workers::{CallerGroup, NativeGroup};
use crate::clean;

fn python(code: &str, name: &str) -> Program {
    Program::start(clean("python3").args(["-u", "-c", &format!("import sys, rankwise as rw\n{code}"), name]))
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn workers_and_programs_call_a_group_of_the_other_language() {
    let (cluster, subject) = start(2).await;
    let (native, caller) =
        (NativeGroup::spawn(&cluster).await.unwrap(), CallerGroup::spawn(&cluster).await.unwrap());
    assert_eq!(native.use_python(subject.clone()).await.unwrap(), (vec![1, 2, 3], "word".to_owned()));
    assert_eq!(caller.use_rust(native.clone(), Buffer::from_slice(&[1.0, 2.0, 4.0])).await.unwrap(), 7.0);

    let name = format!("{:x}", fastrand::u64(..));
    cluster.publish(&format!("{name} native"), &native).await.unwrap();
    cluster.publish(&format!("{name} subject"), &subject).await.unwrap();
    let code = "native, subject = (rw.attach(f'{sys.argv[1]} {which}') for which in ['native', 'subject'])
print(native.total([1.5, 2.0]), ''.join(letter for _, letter in zip(range(4), subject.spell('word'))))";
    assert_eq!(python(code, &name).finish(), (Some(0), "3.5 word\n".to_owned()));
}

#[worker(python = "__main__.Engine")]
trait Engine {
    #[function(execute = "any", concurrent)]
    fn tokens(&self, prompt: String) -> impl Stream<Item = String>;

    #[function(dispatch = "slice", collect = "flatten")]
    fn doubled(&self, numbers: Buffer<i32>) -> Buffer<i32>;
}

#[worker(python = "__main__.Engine")]
trait Mistaken {
    #[function(dispatch = "slice", collect = "flatten")]
    fn doubled(&self, numbers: Buffer<i32>, extra: u8) -> Buffer<i32>;
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn a_rust_program_attaches_to_a_python_drivers_group() {
    let code = "
@rw.worker
class Engine:
    @rw.function(execute='any', concurrent=True)
    async def tokens(self, prompt):
        for word in prompt.split():
            yield word

    @rw.function(dispatch='slice', collect='flatten')
    def doubled(self, numbers):
        return numbers * 2

with rw.Cluster(cpu=2) as cluster:
    cluster.publish(sys.argv[1], cluster.spawn(Engine))
    print('published')
    input()";
    let name = format!("{:x}", fastrand::u64(..));
    let job = python(code, &name);
    job.await_output("published");
    let engine: EngineGroup = rankwise::attach(&name).await.unwrap();
    let tokens: Vec<String> = engine.tokens("one two".into()).await.unwrap().try_collect().await.unwrap();
    assert_eq!(tokens, ["one", "two"]);
    assert_eq!(engine.doubled(Buffer::from_slice(&[1, 2, 3])).await.unwrap()[..], [2, 4, 6]);
    assert_says!(
        rankwise::attach::<MistakenGroup>(&name).await.unwrap_err(),
        "`Engine.doubled`",
        "(numbers, extra) here"
    );
}
