//! A program that never calls `rankwise::init()`.

#[tokio::main]
async fn main() -> Result<(), rankwise::Error> {
    rankwise::Cluster::start(rankwise::Config::cpu(1)).await.map(drop)
}
