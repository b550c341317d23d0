//! kube.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, Config,
    client::{Body, ClientBuilder},
};
use tower::{ServiceBuilder, buffer::BufferLayer};
use tower_pace::{BoxError, RateLimitLayer};

use crate::{Server, too_many};

fn kubernetes(mut config: Config) -> Result<Client, BoxError> {
    config.default_retry = false;
    let pace = RateLimitLayer::builder()
        .default_host(
            config
                .cluster_url
                .authority()
                .map_or("kubernetes", |host| host.as_str()),
        )
        .replay_with(Body::try_clone)
        .build();
    let layers = ServiceBuilder::new()
        .layer(pace)
        .layer(BufferLayer::new(1024));
    let client = ClientBuilder::try_from(config)?.with_layer(&layers).build();
    Ok(client)
}

#[tokio::test]
async fn it_is_paced_and_a_refused_write_goes_again() {
    let server = Server::start(
        r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{}}"#,
        too_many,
    )
    .await;
    let maps = Api::<ConfigMap>::default_namespaced(
        kubernetes(Config::new(server.url.parse().unwrap())).unwrap(),
    );
    let map = ConfigMap {
        data: Some([("note".into(), "refuse me".into())].into()),
        ..ConfigMap::default()
    };
    server
        .check(async || maps.get("a").await.is_ok(), async {
            maps.create(&Default::default(), &map).await.is_ok()
        })
        .await;
}
