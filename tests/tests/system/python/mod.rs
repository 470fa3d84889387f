//! Python workers of a Rust driver.

mod handles;
mod workers;

use futures::StreamExt;
use half::{bf16, f16};
use rankwise::{Buffer, Cluster, Config, Device, ErrorKind, GroupConfig};
use rankwise_tests::assert_says;

use self::workers::{
    Colour, Marker, Mixed, NativeGroup, NoClassGroup, NoMethodGroup, NoModuleGroup, NoStreamGroup,
    NotAsyncGroup, Point, Shade, SubjectGroup, Tagged, TooManyArgumentsGroup, Unusual,
};

fn python_group(ranks: usize) -> GroupConfig {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/python");
    GroupConfig::new("python", Device::Cpu)
        .ranks(ranks)
        .env("PYTHONPATH", folder)
        .env("PYTHONDONTWRITEBYTECODE", "1")
}

async fn cluster(python: GroupConfig) -> Cluster {
    let config = Config::builder().group(python).group(GroupConfig::new("rust", Device::Cpu).ranks(2));
    Cluster::start(config.build().unwrap()).await.unwrap()
}

async fn start(ranks: usize) -> (Cluster, SubjectGroup) {
    let cluster = cluster(python_group(ranks).max_restarts(1)).await;
    let subject = SubjectGroup::spawn(&cluster, 5).await.unwrap();
    (cluster, subject)
}

fn point(x: f32, tags: &[&str]) -> Point {
    Point { x, tags: tags.iter().map(|&tag| tag.to_owned()).collect() }
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn structs_are_dicts_and_buffers_are_arrays_and_both_come_back() {
    let (_cluster, subject) = start(2).await;
    let mixed = Mixed {
        point: Some(point(1.5, &["é"])),
        colours: vec![Colour::Red, Colour::Grey(3), Colour::Mixed { red: 0.25 }],
        by_pair: [((1, i64::MIN), u64::MAX)].into(),
        pixels: Buffer::from_slice(&[1, 2]),
    };
    assert_eq!(
        subject.shown_mixed(mixed.clone()).await.unwrap(),
        "{'point': {'x': 1.5, 'tags': ['é']}, 'colours': ['Red', {'Grey': 3}, {'Mixed': {'red': 0.25}}], \
         'by_pair': {(1, -9223372036854775808): 18446744073709551615}, 'pixels': array([1, 2], dtype=uint8)}"
    );
    assert_eq!(subject.echo(mixed.clone()).await.unwrap(), mixed);
    assert_eq!(subject.shown(vec![0.5, 2.0]).await.unwrap(), "[0.5, 2.0]");
    let halves = [bf16::ONE, bf16::MAX];
    assert_eq!(subject.echo_halves(Buffer::from_slice(&halves)).await.unwrap(), halves);

    let unusual = (Unusual::Integers(Buffer::from_slice(&[i64::MAX])), Marker, u128::MAX, i128::MIN);
    assert_eq!(subject.echo_unusual(unusual.clone()).await.unwrap(), unusual);
    let by_struct = (Unusual::ByColour([(Shade { red: 1 }, 2)].into()), Marker, 0, 0);
    assert_says!(subject.echo_unusual(by_struct).await.unwrap_err(), "as a key", "send pairs");
    assert_says!(subject.echo_half(f16::ONE).await.unwrap_err(), "the bits or the value of an `f16`");

    assert!(subject.echo_buffer(Buffer::default()).await.unwrap().is_empty());
    let large: Buffer<f32> = (0..1 << 20).map(|index| index as f32).collect();
    assert!(subject.echo_buffer(large.clone()).await.unwrap() == large);
    for written in subject.overwrite(large.clone()).await.unwrap() {
        assert!(written[0] == -1.0 && written[1..] == large[1..] && large[0] == 0.0);
    }
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn what_python_returns_becomes_the_declared_type() {
    let (_cluster, subject) = start(1).await;
    for code in [
        "[0, 2.0]",
        "(np.float32(0), torch.tensor(2))",
        "np.array([0, 1, 2], np.float32)[::2]",
        "np.array([0, 2], '>f4')",
        "torch.tensor([0., 2.], requires_grad=True)",
    ] {
        assert_eq!(subject.floats(code.into()).await.unwrap(), [0.0, 2.0], "{code}");
        assert_eq!(subject.buffer(code.into()).await.unwrap()[..], [0.0, 2.0], "{code}");
    }
    for code in ["np.array([0., 2.])", "torch.tensor([0, 2], dtype=torch.bfloat16)"] {
        assert_eq!(subject.floats(code.into()).await.unwrap(), [0.0, 2.0], "{code}");
    }
    let transposed = "np.arange(4, dtype=np.float32).reshape(2, 2).T";
    assert_eq!(subject.buffer(transposed.into()).await.unwrap()[..], [0.0, 2.0, 1.0, 3.0]);
    let matrices =
        subject.matrix("{'a': torch.arange(4).view(2, 2), 'b': np.zeros((2, 0), int)}".into()).await;
    assert_eq!(Vec::from_iter(matrices.unwrap().into_values()), [[vec![0, 1], vec![2, 3]], [vec![], vec![]]]);
    let rows = subject.rows("np.arange(8, dtype=np.int32).reshape(2, 2, 2)".into()).await.unwrap();
    assert_eq!([&rows[0][..], &rows[1][..]], [[0, 1, 2, 3], [4, 5, 6, 7]]);
    assert_eq!(subject.point("Point(1, {'a'})".into()).await.unwrap(), point(1.0, &["a"]));
    assert_eq!(subject.colour("Colour.Red".into()).await.unwrap(), Colour::Red);
    assert_eq!(subject.bytes("b'ab'".into()).await.unwrap(), b"ab");
    assert_eq!(subject.small("(b'ab', 1.0)".into()).await.unwrap(), (*b"ab", f16::ONE));
    let image = "{'kind': 'Image', 'pixels': np.eye(2, dtype=np.uint8), 'scores': [1]}";
    let expected = Tagged::Image { pixels: Buffer::from_slice(&[1, 0, 0, 1]), scores: vec![1.0] };
    assert_eq!(subject.tagged(image.into()).await.unwrap(), expected);
    assert_says!(subject.tagged(image.replace("[1]", "np.ones(1)")).await.unwrap_err(), "`tolist()`");
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn a_wrong_result_names_the_function_and_both_types_and_the_worker_lives() {
    let (_cluster, subject) = start(1).await;
    let error = subject.floats("'text'".into()).await.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::Method, Some(0)));
    assert_says!(error, "Subject.floats", "Python gave a `str`, and Rust declares `Vec<f32>`");
    let error = subject.buffer("np.zeros(3)".into()).await.unwrap_err();
    assert_says!(error, "an array of f64 with the shape [3]", "`Buffer<f32>`", "convert them to f32");
    assert_says!(
        subject.floats("np.zeros((3, 1))".into()).await.unwrap_err(),
        "shape [3, 1]",
        "at [0]",
        "drop an axis"
    );
    let error = subject.point("{'x': 1, 'tags': ['a', 2]}".into()).await.unwrap_err();
    assert_says!(error, "a `dict`", "`Point`", r#"at ["tags"][1]"#);
    assert_says!(subject.point("(1, [])".into()).await.unwrap_err(), "use a dict or a dataclass");
    assert_says!(subject.small("(b'abc', 1.0)".into()).await.unwrap_err(), "3 items, expected 2");
    assert_says!(subject.buffer("rw.Remote([1])".into()).await.unwrap_err(), "it is a `Remote`");
    assert_says!(subject.nothing("1".into()).await.unwrap_err(), "an `int`", "`()`");
    assert_says!(subject.floats("[object()]".into()).await.unwrap_err(), "Rust cannot read a `object`");
    assert_says!(subject.floats("[2**64]".into()).await.unwrap_err(), "more than 64 bits");
    assert_says!(subject.floats("(a := [], a.append(a))".into()).await.unwrap_err(), "holds itself");
    assert_says!(subject.floats("1 / 0".into()).await.unwrap_err(), "ZeroDivisionError", "declared.py");
    let error = subject.items("1".into()).await.map(drop).unwrap_err();
    assert_says!(error, "'int' object", "declared as a stream");
    assert_eq!(subject.add(1).await.unwrap(), [6]);
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn every_dispatch_and_collect_mode_works() {
    let (_cluster, subject) = start(3).await;
    let texts = ["a", "bb", "ccc", "dddd"].map(String::from).to_vec();
    assert_eq!(subject.lengths(texts, vec!["ccc".into()]).await.unwrap(), [1, 2, 0, 4]);
    assert_eq!(subject.doubled((0..20).collect()).await.unwrap(), (0..40).step_by(2).collect());
    assert_eq!(subject.own_part(10).await.unwrap(), "[10, 11, 12]");
    assert_eq!(subject.total(vec![4, -5]).await.unwrap(), -1);
    assert_eq!(subject.rank().await.unwrap(), 1.0);
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn generators_are_streams_and_async_methods_interleave() {
    let (_cluster, subject) = start(1).await;
    let first: Vec<_> = subject.count_up().await.unwrap().take(2).map(Result::unwrap).collect().await;
    assert_eq!(first, [point(0.0, &[]), point(1.0, &[])]);
    assert_eq!(subject.floats("[self.open_streams]".into()).await.unwrap(), [0.0]);

    let mut letters: Vec<_> = subject.spell("hé".into()).await.unwrap().collect().await;
    assert_says!(letters.pop().unwrap().unwrap_err(), "KeyError");
    assert_eq!(letters.into_iter().map(Result::unwrap).collect::<String>(), "hé");
    let (one, other) = tokio::try_join!(subject.meet(), subject.meet()).unwrap();
    assert_eq!(one + other, 1);
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn a_lost_rank_is_named_and_comes_back_with_its_snapshot() {
    let (_cluster, subject) = start(2).await;
    subject.add(1).await.unwrap();
    subject.snapshot().await.unwrap();
    subject.add(10).await.unwrap();
    let error = subject.die().on_rank(1).await.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::WorkerLost, Some(1)));
    assert_eq!(subject.add(0).await.unwrap(), [6, 6]);
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn remotes_and_collectives_cross_between_the_languages() {
    let (cluster, subject) = start(3).await;
    let native = NativeGroup::spawn(&cluster).await.unwrap();
    let of_python = subject.keep(2).await.unwrap();
    assert_eq!(native.fetch(of_python.clone()).await.unwrap(), [[0.0, 1.0, 100.0], [101.0, 200.0, 201.0]]);
    assert_eq!(of_python.fetch().await.unwrap(), subject.fetch(of_python.clone()).await.unwrap().concat());
    assert_eq!(
        subject.fetch(native.keep().await.unwrap()).await.unwrap(),
        [[0.0, 0.0], [0.0, 1.0], [1.0, 1.0]]
    );
    let error = subject.fetch_prompts(native.keep_prompts().await.unwrap()).await.unwrap_err();
    assert_says!(error, "`ids` has 4 items, but its `stop` has 2", "`#[whole]`");
    let cut_alike = subject.keep_prompts("rw.Remote({'ids': [1, 2], 'stop': ['a', 'b']})".into()).await;
    assert_says!(cut_alike.unwrap().fetch().await.unwrap_err(), "Python", "`#[whole]` field");

    let (in_rust, in_python) = tokio::try_join!(native.exchange(), subject.exchange()).unwrap();
    let points =
        [point(0.0, &[]), point(1.0, &[]), point(2.0, &["py"]), point(3.0, &["py"]), point(4.0, &["py"])];
    assert_eq!(in_rust, (vec![23.0; 2], points.to_vec(), vec![0, 1, 2]));
    assert_eq!(in_python, in_rust);
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn a_class_that_does_not_fit_its_trait_fails_the_spawn() {
    let cluster = cluster(python_group(1)).await;
    for (spawned, cause) in [
        (NoModuleGroup::spawn(&cluster).await.map(drop), "No module named 'no_such'"),
        (NoClassGroup::spawn(&cluster).await.map(drop), "there is no class `Plane`"),
        (
            NoMethodGroup::spawn(&cluster).await.map(drop),
            "`two`, but `Plain` has no such method; it has ['one', 'many']",
        ),
        (TooManyArgumentsGroup::spawn(&cluster).await.map(drop), "the trait passes (a, b) to Plain.one()"),
        (NoStreamGroup::spawn(&cluster).await.map(drop), "`Plain.many` is a generator"),
        (NotAsyncGroup::spawn(&cluster).await.map(drop), "make it `async def`"),
    ] {
        let error = spawned.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Spawn, "{error}");
        let text = error.to_string();
        assert!(text.matches(cause).count() == 1 && !text.contains("Traceback"), "{text}");
    }
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn a_device_group_has_one_language_at_a_time() {
    let (cluster, subject) = start(1).await;
    let error = NativeGroup::spawn_in(&cluster, "python").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Config);
    assert_says!(error, "run Python, and `Native` is a Rust worker", "`colocate_with`");
    assert_eq!(subject.add(0).await.unwrap(), [5]);
    subject.stop().await.unwrap();
    let _native = NativeGroup::spawn_in(&cluster, "python").await.unwrap();
    assert_says!(
        SubjectGroup::spawn(&cluster, 0).await.unwrap_err(),
        "run Rust, and `Subject` is a Python worker"
    );
}

#[rankwise::test]
#[ignore = "needs the Python package, with numpy and PyTorch, in the `python3` on the PATH"]
async fn the_config_names_the_interpreter() {
    let (_cluster, subject) = start(1).await;
    let python = subject.interpreter().await.unwrap();
    let named = cluster(python_group(1).python(&python).env("PATH", "/nowhere")).await;
    assert_eq!(SubjectGroup::spawn(&named, 0).await.unwrap().interpreter().await.unwrap(), python);

    let error =
        SubjectGroup::spawn(&cluster(python_group(1).python("/nowhere/python")).await, 0).await.unwrap_err();
    assert_says!(error, "/nowhere/python", "set the group's `python`");
    let error =
        SubjectGroup::spawn(&cluster(python_group(1).python("/usr/bin/python3")).await, 0).await.unwrap_err();
    assert_says!(error, "/usr/bin/python3 cannot import rankwise");
}

#[rankwise::test]
#[ignore = "needs python3.10 on the PATH"]
async fn a_python_that_is_too_old_is_named() {
    let error =
        SubjectGroup::spawn(&cluster(python_group(1).python("python3.10")).await, 0).await.unwrap_err();
    assert_says!(error, "is Python 3.10, and Rankwise needs 3.11 or later", "set the group's `python`");
}
