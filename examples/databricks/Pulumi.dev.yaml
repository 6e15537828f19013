# An Azure Databricks workspace with a GPU cluster and a training job. Pulumi.yaml describes every key.
config:
  clusterproof:target: databricks
  clusterproof:location: eastus
  clusterproof:maxHourlyCost: 5
  clusterproof:vmSize: Standard_NC4as_T4_v3
  clusterproof:workers: 2
  clusterproof:autoTerminationMinutes: 30
  # To train on S3, also run `pulumi config set --secret` for s3AccessKeyId and for s3SecretAccessKey.
  # clusterproof:s3Source: s3://my-bucket/mnist
