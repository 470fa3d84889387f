use rankwise::worker;

struct Generic<T>(T);
#[worker]
impl<T> Generic<T> {}

struct Traited;
#[worker]
impl Drop for Traited {
    fn drop(&mut self) {}
}

#[worker]
fn not_a_struct() {}

struct Unmarked;
impl Unmarked {
    #[rankwise::function]
    fn f(&self) {}
}

#[derive(rankwise::Split)]
enum Choice {}

#[derive(rankwise::Split)]
struct NoColumn(#[split(rows)] Vec<u8>);

#[derive(rankwise::Split)]
struct Unknown(#[split(columns)] Vec<u8>);

#[derive(rankwise::Split)]
struct Both(#[whole] #[split(rows)] Vec<u8>);

#[rankwise::main(flavor = "current_thread")]
async fn with_options() {}

#[rankwise::main]
async fn with_arguments(_: u8) {}

#[rankwise::main]
#[tokio::main]
async fn with_tokio() {}

fn main() {}
